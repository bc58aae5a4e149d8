/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Counts what an epoll instance watches, and an inotify instance's watches and unread events. */
#pragma once

#include "descriptors.h"

/* An epitem starts with its node in the tree. */
static __always_inline bool is_own_item(u64 node)
{
	return (u64)BPF_CORE_READ((struct epitem *)node, ep) == progress.subject;
}

/*
 * Visits the items in order, so that a rotation behind it or ahead of it changes nothing. Each step moves along one edge
 * of the tree, and `progress.identity` says what it is to do at the node where it stands.
 */
enum { GO_LEFT, GO_RIGHT, GO_UP };

static __always_inline long step_item(void)
{
	struct rb_node *node = (void *)progress.position;
	struct rb_node *parent = (void *)(BPF_CORE_READ(node, __rb_parent_color) & ~3ull);
	struct rb_node *left = BPF_CORE_READ(node, rb_left);
	struct rb_node *right = BPF_CORE_READ(node, rb_right);

	if (!is_own_item((u64)node))
		return stop_as(WALK_LOST);
	if (progress.identity == GO_LEFT && left) {
		progress.position = (u64)left;
		return 0;
	}
	if (progress.identity != GO_UP) {
		progress.count++;
		if (right) {
			progress.position = (u64)right;
			progress.identity = GO_LEFT;
			return 0;
		}
	}
	if (!parent)
		return stop_as(WALK_DONE);
	if (BPF_CORE_READ(parent, rb_left) == node)
		progress.identity = GO_RIGHT;
	else if (BPF_CORE_READ(parent, rb_right) == node)
		progress.identity = GO_UP;
	else
		return stop_as(WALK_LOST);
	progress.position = (u64)parent;
	return 0;
}

/* `count` is the items. */
SEC("?raw_tp")
int count_epoll_items(struct progress *from)
{
	begin_run(from);
	if (!progress.position)
		progress.position = (u64)BPF_CORE_READ((struct eventpoll *)subject(), rbr.rb_root.rb_node);
	if (!progress.position)
		stop_as(WALK_DONE);
	else if (is_still_open())
		REPEAT(from, step_item);
	return end_run();
}

static __always_inline long step_watch(void)
{
	u64 next = next_in_list(ADDRESS_OF(progress.subject, struct fsnotify_group, marks_list));
	struct fsnotify_mark *mark = CONTAINER(next, struct fsnotify_mark, g_list);

	if (!next)
		return 1;
	if (BPF_CORE_READ(mark, group) != subject())
		return stop_as(WALK_LOST);
	progress.position = next;
	progress.count++;
	return 0;
}

/* `count` is the watches, and `amount` their bytes. */
SEC("?raw_tp")
int count_watches(struct progress *from)
{
	begin_run(from);
	if (is_still_open())
		REPEAT(from, step_watch);
	progress.amount = progress.count * bpf_core_type_size(struct inotify_inode_mark);
	return end_run();
}

/* An event starts with its node in the queue. */
static __always_inline long step_event(void)
{
	u64 next = next_in_list(ADDRESS_OF(progress.subject, struct fsnotify_group, notification_list));
	u32 name_length = BPF_CORE_READ((struct inotify_event_info *)next, name_len);

	if (!next)
		return 1;
	/* An event does not say whose it is, and one that has been read may be in another queue by now. */
	if (progress.count >= BPF_CORE_READ((struct fsnotify_group *)subject(), q_len))
		return stop_as(WALK_DONE);
	progress.position = next;
	progress.count++;
	progress.amount += kmalloc_size(bpf_core_type_size(struct inotify_event_info) + (name_length ? name_length + 1 : 0));
	return 0;
}

/* `count` is the unread events, and `amount` their bytes. */
SEC("?raw_tp")
int count_events(struct progress *from)
{
	begin_run(from);
	if (is_still_open())
		REPEAT(from, step_event);
	return end_run();
}
