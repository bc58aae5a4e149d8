/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Every process, and those of its descriptors and mappings that lead to memory in the kernel. */
#pragma once

#include "inodes.h"
#include "vma.h"

enum { AF_UNIX = 1, AF_INET = 2, AF_INET6 = 10, AF_PACKET = 17 };

struct found_task {
	u64 address, table;
	u32 pid, padding;
};

enum descriptor_kind {
	DESCRIPTOR_EMPTY,
	DESCRIPTOR_FILE,
	DESCRIPTOR_PIPE,
	DESCRIPTOR_SOCKET,
	DESCRIPTOR_EPOLL,
	DESCRIPTOR_INOTIFY,
	DESCRIPTOR_BPF_MAP,
};

struct found_descriptor {
	u64 file;
	u64 object;		/* an inode, or else the file's private_data */
	u64 system;		/* the file system of that inode */
	u32 number;
	u16 kind, can_read;
};

EXPORT(struct, found_task);
EXPORT(struct, found_descriptor);
EXPORT(enum, descriptor_kind);

/* A thread is listed only if its descriptors are not its leader's, as when the leader has exited. */
SEC("?iter/task")
int list_tasks(struct bpf_iter__task *ctx)
{
	struct bpf_iter_meta *meta = ctx->meta;
	struct task_struct *task = ctx->task;
	struct found_task found = {};

	identify_tool();
	if (!task)
		return 0;
	found.address = (u64)task;
	found.table = (u64)BPF_CORE_READ(task, files);
	if (!found.table || (task->pid != task->tgid && found.table == (u64)BPF_CORE_READ(task, group_leader, files)))
		return 0;
	found.pid = pid_in_own_namespace(BPF_CORE_READ(task, group_leader));
	bpf_seq_write(meta->seq, &found, sizeof(found));
	return 0;
}

static __always_inline bool is_file(struct file *file)
{
	struct address_space *mapping = BPF_CORE_READ(file, f_mapping);

	return mapping && BPF_CORE_READ(file, f_inode, i_mapping) == mapping;
}

/* A file of overlayfs has no pages. It points to the real file, or from 6.13 to a struct that starts with that pointer. */
static __always_inline struct file *real_file(struct file *file)
{
	const u32 OVERLAYFS_MAGIC = 0x794c7630;
	void *inner = BPF_CORE_READ(file, private_data);

	if ((u32)BPF_CORE_READ(file, f_inode, i_sb, s_magic) != OVERLAYFS_MAGIC)
		return file;
	return is_file(inner) ? inner : (void *)kernel_word((u64)inner);
}

static __always_inline enum descriptor_kind classify_file(struct file *file, struct found_descriptor *found)
{
	struct file *real = real_file(file);
	struct inode *inode = BPF_CORE_READ(real, f_mapping, host);

	found->object = (u64)inode;
	found->system = (u64)BPF_CORE_READ(inode, i_sb);
	return BPF_CORE_READ(inode, i_data.nrpages) ? DESCRIPTOR_FILE : DESCRIPTOR_EMPTY;
}

static __always_inline bool may_hold_buffers(struct sock *sock)
{
	return BPF_CORE_READ(sock, sk_backlog.rmem_alloc.counter) || BPF_CORE_READ(sock, sk_wmem_queued) ||
	       BPF_CORE_READ(sock, sk_receive_queue.qlen) || BPF_CORE_READ(sock, sk_ack_backlog) ||
	       BPF_CORE_READ(sock, __sk_common.skc_family) == AF_PACKET;
}

/* The first eight characters of a name, as a little-endian word. */
#define WORD_OF(text) ((u64)text[0] | (u64)text[1] << 8 | (u64)text[2] << 16 | (u64)text[3] << 24 | \
		       (u64)text[4] << 32 | (u64)text[5] << 40 | (u64)text[6] << 48 | (u64)text[7] << 56)

/* These share one inode, and differ in the names of their dentries. */
static __always_inline enum descriptor_kind classify_anonymous(struct file *file)
{
	u64 name = kernel_word((u64)BPF_CORE_READ(file, f_path.dentry, d_name.name));

	if (name == WORD_OF("[eventpoll]"))
		return DESCRIPTOR_EPOLL;
	if (name == WORD_OF("inotify"))
		return DESCRIPTOR_INOTIFY;
	return name == WORD_OF("bpf-map") ? DESCRIPTOR_BPF_MAP : DESCRIPTOR_EMPTY;
}

static __always_inline enum descriptor_kind classify(struct file *file, struct found_descriptor *found)
{
	const u32 S_IFMT = 0170000, S_IFIFO = 010000, S_IFSOCK = 0140000, ANON_INODE_MAGIC = 0x09041934;
	struct inode *inode = BPF_CORE_READ(file, f_inode);
	u32 type = BPF_CORE_READ(inode, i_mode) & S_IFMT;
	struct pipe_inode_info *pipe = BPF_CORE_READ(file, private_data);
	struct socket *socket = (void *)pipe;

	found->object = (u64)pipe;
	if (type == S_IFIFO)
		return BPF_CORE_READ(pipe, head) != BPF_CORE_READ(pipe, tail) ? DESCRIPTOR_PIPE : DESCRIPTOR_EMPTY;
	if (type == S_IFSOCK)
		return may_hold_buffers(BPF_CORE_READ(socket, sk)) ? DESCRIPTOR_SOCKET : DESCRIPTOR_EMPTY;
	if ((u32)BPF_CORE_READ(inode, i_sb, s_magic) == ANON_INODE_MAGIC)
		return classify_anonymous(file);
	return classify_file(file, found);
}

static __always_inline long step_descriptor(void)
{
	const u32 FMODE_READ = 1;
	struct files_struct *files = (void *)progress.detail;
	struct fdtable *table = BPF_CORE_READ(files, fdt);
	struct found_descriptor found = { .number = progress.position };
	struct file *file;

	if (progress.position >= BPF_CORE_READ(table, max_fds))
		return stop_as(WALK_DONE);
	found.file = kernel_word((u64)BPF_CORE_READ(table, fd) + progress.position++ * sizeof(file));
	file = (void *)found.file;
	if (!file)
		return 0;
	found.kind = classify(file, &found);
	found.can_read = BPF_CORE_READ(file, f_mode) & FMODE_READ;
	if (found.kind != DESCRIPTOR_EMPTY)
		send_found(&found, sizeof(found));
	return 0;
}

/* The subject is a task, and `detail` its table of descriptors. */
SEC("?raw_tp")
int walk_descriptors(struct progress *from)
{
	struct task_struct *task = (void *)from->subject;

	begin_run(from);
	if ((u64)BPF_CORE_READ(task, files) == progress.detail)
		REPEAT(from, step_descriptor);
	else
		stop_as(WALK_DONE);
	return end_run();
}

/* The subject is a task, and `detail` an address in it. The file that is mapped there is sent as a descriptor would be. */
SEC("?raw_tp")
int describe_mapped(struct progress *from)
{
	struct task_struct *task = (void *)from->subject;
	struct mm_struct *mm = BPF_CORE_READ(task, mm);
	struct descent descent = { from->detail, (u64)BPF_CORE_READ(mm, mm_mt.ma_root), -1 };
	struct found_descriptor found = {};
	struct vm_area_struct *vma;

	begin_run(from);
#pragma unroll
	for (int level = 0; level < 8; level++) {
		if (descent.at_leaf || !descend(&descent))
			break;
	}
	vma = (void *)descent.entry;
	if (descent.at_leaf && BPF_CORE_READ(vma, vm_mm) == mm)
		found.kind = classify_file(BPF_CORE_READ(vma, vm_file), &found);
	if (found.kind != DESCRIPTOR_EMPTY)
		send_found(&found, sizeof(found));
	stop_as(WALK_DONE);
	return end_run();
}

/*
 * For the programs that measure what a descriptor leads to. Their subject is its `object`, and `detail` its `file`. One
 * that has been closed counts for nothing.
 */
static __always_inline bool is_still_open(void)
{
	struct file *file = (void *)progress.detail;

	if ((u64)BPF_CORE_READ(file, private_data) == progress.subject)
		return true;
	progress.count = progress.amount = 0;
	stop_as(WALK_DONE);
	return false;
}
