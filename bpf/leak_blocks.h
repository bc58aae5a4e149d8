/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* mem-leak: the records of blocks, for a process and for the kernel. */
#pragma once

#include "base.h"

static __always_inline void send_block(enum block_event event, u32 space, u64 address, u64 size, u32 stack,
				       u16 slack)
{
	struct block_record record = {
		RECORD_BLOCK, event, slack, space, address, size, stack, bpf_get_current_pid_tgid(),
	};

	send(&record, offsetof(struct block_record, old_address));
}

static __always_inline void send_free(u32 space, u64 address)
{
	struct block_record record = { RECORD_BLOCK, BLOCK_FREED, 0, space, address };

	if (address)
		send(&record, offsetof(struct block_record, size));
}
