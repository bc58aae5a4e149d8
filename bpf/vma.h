/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Finds the current process's mapping at an address. bpf_find_vma fails whenever any
 * thread holds the mmap lock, so this reads the kernel's tree and checks what it finds.
 */
#pragma once

#include "mapping_tree.h"

enum { VM_WRITE = 2, VM_EXEC = 4, VM_SHARED = 8 };
enum { PROT_WRITE = 2, PROT_EXEC = 4 };
enum { HUGETLBFS_MAGIC = 0x958458f6, TMPFS_MAGIC = 0x01021994 };
enum { MAP_SHARED = 1, MAP_FIXED = 0x10, MAP_ANONYMOUS = 0x20 };

struct mapping {
	u64 vma;		/* 0 in a gap, of which only `end` is known */
	u64 start, end, flags;
	u64 file;
	u64 offset;		/* of `start` in the file */
};

/* False for a gap. A change by another thread can also look like one, for a moment. */
TAKES_POINTERS int mapping_or_gap(u64 address, struct mapping *found)
{
	struct mm_struct *mm = FIELD(bpf_get_current_task_btf(), mm);
	struct vm_area_struct *vma;

	if (!found)
		return false;
	vma = search_mappings(mm, address, &found->end);
	found->vma = 0;
	if (!vma || (u64)BPF_CORE_READ(vma, vm_mm) != (u64)mm)
		return false;
	found->start = BPF_CORE_READ(vma, vm_start);
	found->end = BPF_CORE_READ(vma, vm_end);
	found->flags = BPF_CORE_READ(vma, vm_flags);
	found->file = (u64)BPF_CORE_READ(vma, vm_file);
	found->offset = BPF_CORE_READ(vma, vm_pgoff) << PAGE_SHIFT;
	if (address < found->start || address >= found->end)
		return false;
	found->vma = (u64)vma;
	return true;
}

/* For an address that is expected to be mapped. */
static __always_inline bool find_mapping(u64 address, struct mapping *found)
{
	return mapping_or_gap(address, found) || mapping_or_gap(address, found) ||
	       mapping_or_gap(address, found);
}

/* The full tier comes here under the mmap lock, or can make up for a miss. */
static __always_inline bool mapping_or_sure_gap(u64 address, struct mapping *found)
{
	return IS_BASIC ? find_mapping(address, found) : mapping_or_gap(address, found);
}

/* Shared anonymous memory has a file, named "dev/zero"; no real name holds a slash. */
static __always_inline bool is_anonymous(const struct mapping *mapping)
{
	struct vm_area_struct *vma = (void *)mapping->vma;
	struct file *file = (void *)mapping->file;
	char name[8] = {};

	if (!file || !BPF_CORE_READ(vma, vm_ops))
		return true;
	if (!(mapping->flags & VM_SHARED))
		return false;
	bpf_probe_read_kernel_str(name, sizeof(name), BPF_CORE_READ(file, f_path.dentry, d_name.name));
	return name[3] == '/';
}

/* Anonymous shared memory, a memfd, a System V segment, or a file of tmpfs that has been deleted. */
static __always_inline bool is_nameless_shared(const struct mapping *mapping)
{
	struct file *file = (void *)mapping->file;
	struct inode *inode = BPF_CORE_READ(file, f_inode);
	u32 magic = BPF_CORE_READ(inode, i_sb, s_magic);

	if (!(mapping->flags & VM_SHARED) || (magic != TMPFS_MAGIC && magic != HUGETLBFS_MAGIC))
		return false;
	return !BPF_CORE_READ(inode, i_nlink);
}

static __always_inline u64 page_round_up(u64 bytes)
{
	return (bytes + PAGE_SIZE - 1) & ~(PAGE_SIZE - 1);
}
