/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* How much of a range of the current process is writable. */
#pragma once

#include "vma.h"

struct writable {
	u64 address, end, bytes;
	bool files_too;
};

static long add_if_writable(u32 index, struct writable *sum)
{
	struct mapping mapping = {};
	bool mapped = mapping_or_gap(sum->address, &mapping);
	u64 end = mapping.end > sum->address && mapping.end < sum->end ? mapping.end : sum->end;

	if (mapped && mapping.flags & VM_WRITE && (sum->files_too || is_anonymous(&mapping)))
		sum->bytes += end - sum->address;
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
