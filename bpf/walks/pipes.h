/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Measures what waits in a pipe, without the pages that belong to something else. */
#pragma once

#include "descriptors.h"

static __always_inline long step_pipe(void)
{
	const u32 PIPE_BUF_FLAG_PACKET = 8, PIPE_BUF_FLAG_CAN_MERGE = 0x10;
	struct pipe_inode_info *pipe = (void *)progress.subject;
	u32 slots = BPF_CORE_READ(pipe, ring_size);
	struct pipe_buffer *buffer;
	const struct pipe_buf_operations *operations;

	if (progress.position >= slots || slots & (slots - 1))
		return stop_as(WALK_DONE);
	buffer = (void *)BPF_CORE_READ(pipe, bufs) + progress.position++ * bpf_core_type_size(struct pipe_buffer);
	/* A slot loses these once it has been read. */
	operations = BPF_CORE_READ(buffer, ops);
	if (!operations)
		return 0;
	/*
	 * Only write(2) sets these flags, and it takes a whole page. splice(2) lends a page of a file or of a process,
	 * except from a socket, whose page it takes over. That kind alone can be neither confirmed nor stolen.
	 */
	if (BPF_CORE_READ(buffer, flags) & (PIPE_BUF_FLAG_PACKET | PIPE_BUF_FLAG_CAN_MERGE))
		progress.count++;
	else if (!BPF_CORE_READ(operations, confirm) && !BPF_CORE_READ(operations, try_steal))
		progress.amount += BPF_CORE_READ(buffer, len);
	return 0;
}

/* `count` is whole pages, and `amount` is bytes beside those. */
SEC("?raw_tp")
int measure_pipe(struct progress *from)
{
	begin_run(from);
	if (is_still_open())
		REPEAT(from, step_pipe);
	return end_run();
}
