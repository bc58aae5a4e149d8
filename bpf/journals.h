/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What the other hooks have to do for a process whose calls go to a stub's journal, and not through the ring. */
#pragma once

#include "base.h"

static __always_inline u64 journal_word(const struct process *process, u64 offset)
{
	u64 word = 0;

	bpf_probe_read_user(&word, sizeof(word), (void *)(process->journal + offset));
	return word;
}

/* Gives the next record its place among the journal's entries. */
__noinline int send_stamp(const struct process *process)
{
	struct journal_record record = { RECORD_STAMP };

	if (!process || !process->journal)
		return 0;
	record.space = process->space;
	record.stamp = journal_word(process, offsetof(struct journal_controls, clock));
	send(&record, sizeof(record));
	return 0;
}

/*
 * Probes take a while to remove. Meanwhile they leave new calls to the stub, from its first trap on. If the stub has
 * given way to probes instead, all its entries come before the first of theirs.
 */
__noinline int stub_has_taken_over(struct process *process)
{
	struct journal_record record = { .kind = RECORD_STAMP, .stamp = -1 };

	if (!process || !process->journal)
		return false;
	if (journal_word(process, offsetof(struct journal_controls, is_live)))
		return true;
	record.space = process->space;
	send(&record, sizeof(record));
	process->journal = 0;
	return false;
}

/* What the stub has been taught about the code's addresses may not hold for the next code there. */
__noinline int announce_lost_code(const struct process *process)
{
	struct journal_record record = { RECORD_CODE_LOST };

	if (!process || !process->journal)
		return 0;
	record.space = process->space;
	send_notice(&record, sizeof(record), false);
	return 0;
}

__noinline int wake_tool(void)
{
	u32 kind = RECORD_WAKE;

	bpf_ringbuf_output(&ring, &kind, sizeof(kind), BPF_RB_FORCE_WAKEUP);
	return 0;
}
