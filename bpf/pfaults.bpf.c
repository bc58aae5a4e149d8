// SPDX-License-Identifier: MIT OR Apache-2.0
/* pfaults: one record for each serviced page fault. */
#include "faults.h"
#include "files.h"

static __always_inline void name_mapping(struct fault_record *record)
{
	struct mm_struct *mm = FIELD(bpf_get_current_task_btf(), mm);
	struct mapping mapping = {};
	struct sighting seen = {};
	struct file_entry *entry;

	record->file = FILE_UNKNOWN;
	if (!find_mapping(record->address, &mapping))
		return;
	record->offset = record->address - mapping.start;
	if (is_nameless_shared(&mapping)) {
		record->file = FILE_SHARED;
	} else if (!is_anonymous(&mapping)) {
		sight_mapping(&seen, &mapping, record->pid);
		key_by_inode(&seen);
		/* A row has the name at the time of its fault, so a file that is renamed gets a new number. */
		seen.key.size = hash_of_name(seen.dentry);
		entry = file_entry_of(&seen);
		record->file = entry ? entry->id : FILE_UNKNOWN;
		record->offset += mapping.offset;
	} else if (record->address >= FIELD(mm, start_brk) && record->address < page_round_up(FIELD(mm, brk))) {
		record->file = FILE_HEAP;
		record->offset = record->address - FIELD(mm, start_brk);
	} else if (mapping.start <= FIELD(mm, start_stack) && FIELD(mm, start_stack) <= mapping.end) {
		record->file = FILE_STACK;
	} else {
		record->file = mapping.start == (u64)FIELD(mm, context.vdso) ? FILE_VDSO : FILE_NONE;
	}
}

static __always_inline int log_fault(struct bpf_perf_event_data *ctx, bool major)
{
	struct fault_record record = { .kind = RECORD_FAULT, .major = major };
	struct task_struct *task = bpf_get_current_task_btf();
	u64 ids = bpf_get_current_pid_tgid();
	struct fault fault;

	if (!end_fault(ctx, &fault))
		return 0;
	count(COUNT_EVENTS, 1);
	record.time_ns = bpf_ktime_get_ns();
	record.elapsed_ns = record.time_ns - fault.start_ns;
	if (record.elapsed_ns < settings.slower_ns || (settings.major_only && !major))
		return 0;
	record.write = !!(fault.error_code & FAULT_WRITE);
	record.address = fault.address;
	record.pid = own_level ? pid_in_own_namespace(FIELD(task, group_leader)) : ids >> 32;
	record.tid = own_level ? pid_in_own_namespace(task) : ids;
	COPY_FIELD(record.comm, FIELD(task, group_leader)->comm);
	if (settings.mappings)
		name_mapping(&record);
	send(&record, sizeof(record));
	return 0;
}

SEC("?perf_event")
int on_minor(struct bpf_perf_event_data *ctx)
{
	return log_fault(ctx, false);
}

SEC("?perf_event")
int on_major(struct bpf_perf_event_data *ctx)
{
	return log_fault(ctx, true);
}
