/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The kernel types that the programs use, reduced to the fields that they read.
 * Offsets come from the running kernel's BTF. A `___suffix` marks a field that
 * only some kernels have; bpf/compat.h chooses between them.
 */
#ifndef __VMLINUX_H__
#define __VMLINUX_H__

typedef signed char __s8, s8;
typedef unsigned char __u8, u8;
typedef short __s16, s16;
typedef unsigned short __u16, u16, __be16;
typedef int __s32, s32;
typedef unsigned int __u32, u32, __be32, __wsum;
typedef long long __s64, s64;
typedef unsigned long long __u64, u64;
typedef _Bool bool;
enum { false, true };

enum { BPF_MAP_TYPE_HASH = 1, BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_PROG_ARRAY };
enum { BPF_MAP_TYPE_PERCPU_ARRAY = 6, BPF_MAP_TYPE_LRU_HASH = 9, BPF_MAP_TYPE_RINGBUF = 27 };
enum { BPF_ANY, BPF_NOEXIST };
enum { BPF_F_NO_PREALLOC = 1 };
enum { BPF_RB_NO_WAKEUP = 1, BPF_RB_FORCE_WAKEUP };
enum { BPF_RB_AVAIL_DATA };

#include "machine.h"

struct bpf_perf_event_data {
	bpf_user_pt_regs_t regs;
	u64 sample_period;
	u64 addr;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct { int counter; } atomic_t;
typedef struct { unsigned long sig[1]; } sigset_t;
struct list_head { struct list_head *next, *prev; };
struct rb_node { unsigned long __rb_parent_color; struct rb_node *rb_right, *rb_left; };
struct rb_root { struct rb_node *rb_node; };
struct rb_root_cached { struct rb_root rb_root; };

/* Tasks */
struct upid { int nr; struct pid_namespace *ns; };
struct pid { unsigned int level; struct upid numbers[1]; };
struct sigpending { sigset_t signal; };
struct signal_struct {
	atomic_t live;
	unsigned int flags;
	int group_exit_code;
	struct task_struct *group_exec_task;
	struct sigpending shared_pending;
	struct mm_struct *oom_mm;
};
struct signal_struct___5_10 { struct task_struct *group_exit_task; };
struct sigaction { void (*sa_handler)(int); };
struct k_sigaction { struct sigaction sa; };
struct sighand_struct { struct k_sigaction action[64]; };
struct kernfs_node { u64 id; };
struct cgroup_subsys_state { struct cgroup *cgroup; struct cgroup_subsys_state *parent; };
struct cgroup { struct cgroup_subsys_state self; struct kernfs_node *kn; };
struct css_set { struct cgroup *dfl_cgrp; };
struct return_instance { unsigned long stack, orig_ret_vaddr; struct return_instance *next; };
struct uprobe_task { struct return_instance *return_instances; };
struct linux_binprm { const char *filename; };

struct task_struct {
	struct thread_info thread_info;
	unsigned int flags, ptrace;
	unsigned int in_execve : 1;
	int pid, tgid, exit_code, pagefault_disabled;
	char comm[16];
	u64 start_time;
	struct task_struct *group_leader, *parent;
	struct pid *thread_pid;
	struct mm_struct *mm;
	struct fs_struct *fs;
	struct files_struct *files;
	void *stack;
	struct signal_struct *signal;
	struct sighand_struct *sighand;
	sigset_t blocked;
	struct sigpending pending;
	unsigned long jobctl, min_flt, maj_flt;
	unsigned long sas_ss_sp, sas_ss_size;
	struct css_set *cgroups;
	struct uprobe_task *utask;
	struct thread_struct thread;
};

struct task_rss_stat { int events; int count[4]; };
struct task_struct___6_1 { struct task_rss_stat rss_stat; };

struct bpf_iter__task { void *meta; struct task_struct *task; };

struct hrtimer { s64 _softexpires; };
struct timer_list { unsigned long expires; };

/* Address spaces */
enum maple_type { maple_leaf_64 = 1, maple_range_64, maple_arange_64 };
struct maple_range_64 { unsigned long pivot[15]; void *slot[16]; };
struct maple_arange_64 { unsigned long pivot[9]; void *slot[10]; };
struct maple_tree { void *ma_root; };
struct xol_area { unsigned long vaddr; };
struct uprobes_state { struct xol_area *xol_area; };
typedef struct { void *vdso; } mm_context_t;
struct percpu_counter { s64 count; s32 *counters; };

struct mm_struct {
	struct maple_tree mm_mt;
	atomic_t mm_users;
	unsigned long total_vm, data_vm, exec_vm, start_code, end_code, start_brk, brk, start_stack;
	mm_context_t context;
	struct task_struct *owner;
	struct file *exe_file;
	struct uprobes_state uprobes_state;
	struct percpu_counter rss_stat[4];
};
struct mm_struct___5_10 { struct rb_root mm_rb; };
struct vm_area_struct___5_10 { struct rb_node vm_rb; };
struct mm_rss_stat { long _unused; };
struct mm_struct___6_1 { struct mm_rss_stat rss_stat; };

struct vm_area_struct {
	unsigned long vm_start, vm_end, vm_flags, vm_pgoff;
	struct mm_struct *vm_mm;
	const void *vm_ops;
	struct file *vm_file;
	struct { struct rb_node rb; } shared;
};

/* Files */
struct hlist_node { struct hlist_node *next; };
struct hlist_head { struct hlist_node *first; };
struct timespec64 { s64 tv_sec; long tv_nsec; };
struct qstr { u64 hash_len; const unsigned char *name; };
struct lockref { int count; };
struct dentry {
	struct dentry *d_parent;
	struct qstr d_name;
	struct inode *d_inode;
	struct super_block *d_sb;
	struct lockref d_lockref;
	struct hlist_node d_alias, d_sib;
	struct hlist_head d_children;
};
struct dentry___6_1 { struct list_head d_child, d_subdirs; };
struct dentry___d_u { union { struct hlist_node d_alias; } d_u; };
struct vfsmount { struct dentry *mnt_root; };
struct mount { struct mount *mnt_parent; struct dentry *mnt_mountpoint; struct vfsmount mnt; };
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct fs_struct { struct path root; };
struct file { struct path f_path; struct inode *f_inode; struct address_space *f_mapping; unsigned int f_mode; void *private_data; };
struct fdtable { unsigned int max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };
struct super_block { u32 s_dev; unsigned long s_magic; struct dentry *s_root; struct list_head s_list, s_inodes; };
struct xarray { unsigned int xa_flags; void *xa_head; };
struct address_space { struct inode *host; struct xarray i_pages; struct rb_root_cached i_mmap; unsigned long nrpages; };

struct inode {
	unsigned long i_ino;
	s64 i_size, i_mtime_sec;
	u32 i_mtime_nsec, i_generation, i_nlink, i_flags, i_rdev;
	u16 i_mode;
	struct list_head i_sb_list;
	struct address_space *i_mapping, i_data;
	u8 i_blkbits;
	struct super_block *i_sb;
	struct hlist_head i_dentry;
};
struct inode___6_1 { struct timespec64 i_mtime; };
struct inode___6_7 { struct timespec64 __i_mtime; };

/* Pages and slabs */
enum pageflags { PG_dirty = 4, PG_head = 6 };
struct page { unsigned long _unused; };
struct folio { struct address_space *mapping; unsigned long _flags_1, memcg_data; };
struct folio___6_1 { unsigned char _folio_order; };
struct page___5_10 { struct address_space *mapping; unsigned char compound_order; };
struct page___6_1 { unsigned long compound_head; };
struct kmem_cache { unsigned int object_size; };

/* BPF's own */
typedef struct { u64 _unused; } u64_stats_t;
struct bpf_prog_stats { u64_stats_t misses; };
struct bpf_prog { struct bpf_prog_stats *stats; };
struct bpf_array { void *pptrs[1]; };

#pragma clang attribute pop

#endif
