/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Measures a socket's buffers. The kernel keeps their sum, but some of that is in slab caches, and some is pages that
 * sendfile has borrowed from a file. So that nothing is counted twice, the tool also asks for some of the buffers.
 */
#pragma once

#include "descriptors.h"

enum { IPPROTO_TCP = 6, IPPROTO_UDP = 17 };

struct found_buffer {
	u32 bytes;		/* with its overhead */
	u32 header;		/* the sk_buff itself */
	u32 head;		/* its data, if that came from kmalloc */
	u32 borrowed;
};

struct found_socket {
	u64 received, unsent;
	u64 ring_pages;
	u64 queues[2];		/* the heads of those that are not empty */
	u64 first_unaccepted;
	struct found_buffer unacknowledged;
	u32 queue_length;	/* a Unix socket's buffers are charged to the sender, so it has no sum */
	u32 unaccepted_count;
	u16 family, protocol, local_port, remote_port;
	u8 local[16], remote[16];
	u8 path[108];
	u32 path_length;
};

/* A connection that nobody has accepted. Its peer may have sent to it already. */
struct found_connection {
	u64 received;
	struct found_buffer first;
};

EXPORT(struct, found_connection);

struct found_socket socket_found;

static __always_inline void measure_buffer(struct sk_buff *buffer, struct found_buffer *found)
{
	const u8 SKBFL_ZEROCOPY_ENABLE = 1, SKBFL_SHARED_FRAG = 2;
	u32 end = BPF_CORE_READ(buffer, end);
	struct skb_shared_info *shared = (void *)BPF_CORE_READ(buffer, head) + end;
	bool is_borrowed = BPF_CORE_READ(shared, flags) & (SKBFL_ZEROCOPY_ENABLE | SKBFL_SHARED_FRAG);

	found->bytes = BPF_CORE_READ(buffer, truesize);
	found->header = (bpf_core_type_size(struct sk_buff) + 63) & ~63;
	found->head = BPF_CORE_READ_BITFIELD_PROBED(buffer, head_frag) ? 0 : end + bpf_core_type_size(struct skb_shared_info);
	found->borrowed = is_borrowed ? BPF_CORE_READ(buffer, data_len) : 0;
}

static __always_inline long step_buffer(void)
{
	u64 next = next_in_list(progress.subject);
	struct found_buffer found;

	/* A queue that is being read loses its place all the time, and what has been found will do as a sample. */
	if (!next || progress.count++ >= progress.detail)
		return stop_as(WALK_DONE);
	progress.position = next;
	measure_buffer((void *)next, &found);
	send_found(&found, sizeof(found));
	return 0;
}

/* The subject is the head of a queue, and `detail` the most buffers to send. */
SEC("?raw_tp")
int walk_buffers(struct progress *from)
{
	begin_run(from);
	REPEAT(from, step_buffer);
	return end_run();
}

static __always_inline long step_connection(void)
{
	struct request_sock *request = (void *)(progress.position ?: progress.subject);
	struct sock *sock = BPF_CORE_READ(request, sk);
	struct sk_buff *first = BPF_CORE_READ(sock, sk_receive_queue.next);
	u64 head = ADDRESS_OF(sock, struct sock, sk_receive_queue);
	int received = BPF_CORE_READ(sock, sk_backlog.rmem_alloc.counter);
	struct found_connection found = { received };

	/* Nothing that has been freed would have a queue that points back to it. */
	if (received > 0 && (u64)first != head && kernel_word((u64)first + sizeof(first)) == head) {
		measure_buffer(first, &found.first);
		send_found(&found, sizeof(found));
	}
	progress.position = (u64)BPF_CORE_READ(request, dl_next);
	return progress.position && ++progress.count < progress.detail ? 0 : stop_as(WALK_DONE);
}

/* The subject is the first connection, and `detail` their number. */
SEC("?raw_tp")
int walk_unaccepted(struct progress *from)
{
	begin_run(from);
	REPEAT(from, step_connection);
	return end_run();
}

static __always_inline u64 unless_empty(u64 queue)
{
	return BPF_CORE_READ((struct sk_buff_head *)queue, qlen) ? queue : 0;
}

static __always_inline void measure_tcp(struct sock *sock)
{
	const u8 TCP_LISTEN = 10;
	struct inet_connection_sock *listener = (void *)sock;
	/* An sk_buff starts with its node in this tree. */
	struct sk_buff *unacknowledged = (void *)BPF_CORE_READ(sock, tcp_rtx_queue.rb_node);

	if (BPF_CORE_READ(sock, __sk_common.skc_state) == TCP_LISTEN) {
		socket_found.first_unaccepted = (u64)BPF_CORE_READ(listener, icsk_accept_queue.rskq_accept_head);
		socket_found.unaccepted_count = BPF_CORE_READ(sock, sk_ack_backlog);
		return;
	}
	socket_found.queues[1] = unless_empty(ADDRESS_OF(sock, struct sock, sk_write_queue));
	if (unacknowledged)
		measure_buffer(unacknowledged, &socket_found.unacknowledged);
}

static __always_inline void measure_internet(struct sock *sock)
{
	socket_found.local_port = BPF_CORE_READ(sock, __sk_common.skc_num);
	socket_found.remote_port = __builtin_bswap16(BPF_CORE_READ(sock, __sk_common.skc_dport));
	if (socket_found.family == AF_INET) {
		bpf_core_read(socket_found.local, 4, &sock->__sk_common.skc_rcv_saddr);
		bpf_core_read(socket_found.remote, 4, &sock->__sk_common.skc_daddr);
	} else if (bpf_core_field_exists(sock->__sk_common.skc_v6_daddr)) {
		bpf_core_read(socket_found.local, 16, &sock->__sk_common.skc_v6_rcv_saddr);
		bpf_core_read(socket_found.remote, 16, &sock->__sk_common.skc_v6_daddr);
	}
	if (socket_found.protocol == IPPROTO_TCP)
		measure_tcp(sock);
	else if (socket_found.protocol == IPPROTO_UDP)
		socket_found.queues[1] = unless_empty(ADDRESS_OF(sock, struct udp_sock, reader_queue));
}

/* A client has no address of its own, so it goes by its server's. */
static __always_inline void name_unix(struct unix_sock *sock)
{
	struct unix_sock *peer = (void *)BPF_CORE_READ(sock, peer);
	struct unix_address *address = BPF_CORE_READ(sock, addr) ?: BPF_CORE_READ(peer, addr);
	const u32 FAMILY_BYTES = 2;

	if (!address)
		return;
	socket_found.path_length = BPF_CORE_READ(address, len) - FAMILY_BYTES;
	/* A sockaddr_un follows the struct. */
	bpf_probe_read_kernel(socket_found.path, sizeof(socket_found.path),
			      (void *)address + bpf_core_type_size(struct unix_address) + FAMILY_BYTES);
}

static __always_inline u64 pages_of_ring(u64 address)
{
	struct packet_ring_buffer *packets = (void *)address;

	if (!BPF_CORE_READ(packets, pg_vec))
		return 0;
	return (u64)BPF_CORE_READ(packets, pg_vec_pages) * BPF_CORE_READ(packets, pg_vec_len);
}

SEC("?raw_tp")
int measure_socket(struct progress *from)
{
	struct socket *socket = (void *)from->subject;
	struct sock *sock = BPF_CORE_READ(socket, sk);
	int received = BPF_CORE_READ(sock, sk_backlog.rmem_alloc.counter);
	int unsent = BPF_CORE_READ(sock, sk_wmem_queued);

	begin_run(from);
	__builtin_memset(&socket_found, 0, sizeof(socket_found));
	socket_found.family = BPF_CORE_READ(sock, __sk_common.skc_family);
	socket_found.protocol = BPF_CORE_READ(sock, sk_protocol);
	socket_found.received = received > 0 ? received : 0;
	socket_found.unsent = unsent > 0 ? unsent : 0;
	socket_found.queues[0] = unless_empty(ADDRESS_OF(sock, struct sock, sk_receive_queue));
	if (socket_found.family == AF_INET || socket_found.family == AF_INET6) {
		measure_internet(sock);
	} else if (socket_found.family == AF_UNIX) {
		socket_found.queue_length = BPF_CORE_READ(sock, sk_receive_queue.qlen);
		if (bpf_core_type_exists(struct unix_sock))
			name_unix((void *)sock);
	} else if (socket_found.family == AF_PACKET && bpf_core_type_exists(struct packet_sock)) {
		socket_found.ring_pages = pages_of_ring(ADDRESS_OF(sock, struct packet_sock, rx_ring)) +
					  pages_of_ring(ADDRESS_OF(sock, struct packet_sock, tx_ring));
	}
	if (is_still_open())
		send_found(&socket_found, sizeof(socket_found));
	stop_as(WALK_DONE);
	return end_run();
}
