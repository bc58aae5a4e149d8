/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* How much of a range of the current process is writable. */
#pragma once

#include "vma.h"

struct writable {
	u64 address, end, bytes;
	bool files_too;
};

/* Where the mapping or the gap at the address ends, plus one if it counts. */
IN_LOOP u64 end_of_piece(u64 address, u32 files_too)
{
	struct mapping mapping = {};
	bool mapped = mapping_or_sure_gap(address, &mapping);

	return mapping.end + (mapped && mapping.flags & VM_WRITE && (files_too || is_anonymous(&mapping)));
}

static long add_if_writable(u32 index, struct writable *sum)
{
	u64 piece = end_of_piece(sum->address, sum->files_too), end = piece & ~1ull;

	if (end <= sum->address || end > sum->end)
		end = sum->end;
	sum->bytes += (piece & 1) * (end - sum->address);
	sum->address = end;
	return end == sum->end;
}

__noinline u64 writable_bytes(u64 start, u64 length, u32 files_too)
{
	struct writable sum = { start, start + page_round_up(length), 0, files_too };

	if (sum.end > start)
		bpf_loop(1 << 17, add_if_writable, &sum, 0);
	return sum.bytes;
}
