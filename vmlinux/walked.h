/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The kernel types that only bpf/walks reads, in the manner of vmlinux.h. */
#pragma once

#include "vmlinux.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct bpf_iter_meta { struct seq_file *seq; };

/* The page cache */
struct xa_node { unsigned char shift; struct xarray *array; void *slots[64]; unsigned long marks[3]; };
struct obj_cgroup { struct mem_cgroup *memcg; };

/* Pipes */
struct pipe_buf_operations { void *confirm, *try_steal; };
struct pipe_buffer { unsigned int len, flags; const struct pipe_buf_operations *ops; };
struct pipe_inode_info { unsigned int head, tail, ring_size; struct pipe_buffer *bufs; };

/* Sockets */
struct sk_buff { struct sk_buff *next; unsigned int data_len, end, truesize; unsigned char *head; u8 head_frag : 1; };
struct sk_buff_head { struct sk_buff *next; u32 qlen; };
struct skb_shared_info { u8 flags; };
struct in6_addr { u32 words[4]; };
struct sock_common {
	u32 skc_daddr, skc_rcv_saddr;
	u16 skc_dport, skc_num, skc_family;
	unsigned char skc_state;
	struct in6_addr skc_v6_daddr, skc_v6_rcv_saddr;
};
struct sock {
	struct sock_common __sk_common;
	struct sk_buff_head sk_receive_queue, sk_write_queue;
	struct { atomic_t rmem_alloc; } sk_backlog;
	struct rb_root tcp_rtx_queue;
	int sk_wmem_queued;
	u32 sk_ack_backlog;
	u16 sk_protocol;
};
struct socket { struct sock *sk; };
struct request_sock { struct request_sock *dl_next; struct sock *sk; };
struct request_sock_queue { struct request_sock *rskq_accept_head; };
struct inet_connection_sock { struct request_sock_queue icsk_accept_queue; };
struct udp_sock { struct sk_buff_head reader_queue; };
struct unix_address { int len; };
struct unix_sock { struct unix_address *addr; struct sock *peer; };
struct packet_ring_buffer { void *pg_vec; unsigned int pg_vec_pages, pg_vec_len; };
struct packet_sock { struct packet_ring_buffer rx_ring, tx_ring; };

/* epoll and inotify */
struct eventpoll { struct rb_root_cached rbr; };
struct epitem { struct eventpoll *ep; };
struct fsnotify_group { struct list_head notification_list, marks_list; unsigned int q_len; };
struct fsnotify_mark { struct fsnotify_group *group; struct list_head g_list; };
struct inotify_event_info { int name_len; };
struct inotify_inode_mark { int wd; };

/* BPF maps */
enum bpf_map_type { BPF_MAP_TYPE_UNSPEC };
struct bpf_map { enum bpf_map_type map_type; u32 key_size, value_size, max_entries, map_flags; char name[16]; };
struct bpf_htab { struct percpu_counter pcount; atomic_t count; bool use_percpu_counter; };
struct bpf_iter__bpf_map { struct bpf_iter_meta *meta; struct bpf_map *map; };

#pragma clang attribute pop
