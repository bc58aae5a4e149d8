/*
 * Kernel memory that is in nobody's RSS, in known amounts. Each scenario keeps what it made until it
 * exits, and allocates it in a function of its own. With PACE set, it sleeps that many microseconds
 * after each portion, so that the memory can be watched while it grows.
 */
#include "work.h"
#include <arpa/inet.h>
#include <linux/bpf.h>
#include <linux/if_packet.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>

#define MIB (1l << 20)

/* Never written, so it adds nothing to the RSS. */
static char zeros[MIB];

static void pace(void)
{
	if (getenv("PACE"))
		usleep(atol(getenv("PACE")));
}

static void allow_many_descriptors(void)
{
	struct rlimit limit;

	CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	CHECK(!setrlimit(RLIMIT_NOFILE, &limit));
}

FRAME void fill_pipe(int fd) { CHECK(write(fd, zeros, MIB) == MIB); }

/* pipes MIB: that many pipes, each with 1 MiB that nobody reads. */
static void pipes(void)
{
	allow_many_descriptors();
	for (long i = 0; i < NUMBER(0); i++) {
		int ends[2];

		CHECK(!pipe(ends) && fcntl(ends[1], F_SETPIPE_SZ, MIB) == MIB);
		fill_pipe(ends[1]);
		pace();
	}
}

#define MESSAGE 32768

FRAME void send_message(int fd) { CHECK(send(fd, zeros, MESSAGE, 0) == MESSAGE); }

/* Room for 1 MiB and its overhead, whatever the system's limit is. */
static void widen(int fd)
{
	int bytes = 4 * MIB;

	if (setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &bytes, sizeof(bytes)))
		CHECK(!setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &bytes, sizeof(bytes)));
	if (setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &bytes, sizeof(bytes)))
		CHECK(!setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof(bytes)));
}

/* Returns the sending end. The other end stays open, and is never read. */
static int connect_to_self(int family, int type)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	socklen_t length = sizeof(address);
	int receiver, sender, pair[2];

	if (family == AF_UNIX) {
		CHECK(!socketpair(AF_UNIX, type, 0, pair));
		widen(pair[0]);
		return pair[0];
	}
	receiver = socket(AF_INET, type, 0);
	sender = socket(AF_INET, type, 0);
	widen(receiver);
	widen(sender);
	CHECK(!bind(receiver, (void *)&address, length) && !getsockname(receiver, (void *)&address, &length));
	CHECK(type != SOCK_STREAM || !listen(receiver, 1));
	CHECK(!connect(sender, (void *)&address, length));
	CHECK(type != SOCK_STREAM || (accept(receiver, NULL, NULL) >= 0 && !close(receiver)));
	return sender;
}

static void queue_unread(int family, int type)
{
	allow_many_descriptors();
	for (long i = 0; i < NUMBER(0); i++) {
		int fd = connect_to_self(family, type);

		for (long sent = 0; sent < MIB; sent += MESSAGE)
			send_message(fd);
		pace();
	}
}

/* tcp MIB, udp MIB, local MIB: that many connections, each with 1 MiB that nobody reads. */
static void tcp(void) { queue_unread(AF_INET, SOCK_STREAM); }
static void udp(void) { queue_unread(AF_INET, SOCK_DGRAM); }
static void local(void) { queue_unread(AF_UNIX, SOCK_STREAM); }

FRAME void make_ring(int fd, const struct tpacket_req *shape) { CHECK(!setsockopt(fd, SOL_PACKET, PACKET_RX_RING, shape, sizeof(*shape))); }

/* ring MIB: a packet socket's ring, not mapped. With protocol 0 the socket receives nothing. */
static void ring(void)
{
	long blocks = NUMBER(0) * MIB / 65536;
	struct tpacket_req shape = { 65536, blocks, 2048, blocks * 32 };

	make_ring(socket(AF_PACKET, SOCK_RAW, 0), &shape);
}

FRAME char read_far_apart(const volatile char *at) { return *at; }

/* page_tables MIB: reads one byte under each page table of a sparse mapping, which maps the zero page. */
static void page_tables(void)
{
	size_t entries = PAGE / 8;
	size_t tables = NUMBER(0) * MIB / PAGE;
	char *sparse = mmap(NULL, tables * entries * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	CHECK(sparse != MAP_FAILED);
	madvise(sparse, tables * entries * PAGE, MADV_NOHUGEPAGE);
	for (size_t i = 0; i < tables; i++) {
		read_far_apart(sparse + i * entries * PAGE);
		if (i % 256 == 255)
			pace();
	}
}

FRAME void create_map(union bpf_attr *shape) { CHECK(syscall(SYS_bpf, BPF_MAP_CREATE, shape, sizeof(*shape)) >= 0); }

static void make_maps(int type, const char *name)
{
	for (long i = 0; i < NUMBER(0); i++) {
		union bpf_attr shape = { .map_type = type, .key_size = 4, .value_size = 4096, .max_entries = NUMBER(1) * MIB / 4096 };

		strcpy(shape.map_name, name);
		create_map(&shape);
		pace();
	}
}

/* bpf_arrays COUNT MIB: maps of that size each, which the kernel takes from vmalloc. */
static void bpf_arrays(void) { make_maps(BPF_MAP_TYPE_ARRAY, "hoard"); }

/* bpf_percpu COUNT MIB: maps of that size each, for each possible CPU. */
static void bpf_percpu(void) { make_maps(BPF_MAP_TYPE_PERCPU_ARRAY, "hoard_percpu"); }

FRAME void spool(int fd) { CHECK(write(fd, zeros, MIB) == MIB); }

static void fill_file(int fd, long mebibytes)
{
	CHECK(fd >= 0);
	for (long i = 0; i < mebibytes; i++) {
		spool(fd);
		pace();
	}
}

/* deleted PATH MIB: a file that is kept open after its name is gone. In a tmpfs it is shared memory. */
static void deleted(void)
{
	int fd = open(args[0], O_RDWR | O_CREAT | O_EXCL, 0600);

	CHECK(!unlink(args[0]));
	fill_file(fd, NUMBER(1));
}

/* memfd MIB */
static void memfd(void) { fill_file(memfd_create("hoard", 0), NUMBER(0)); }

/* A segment outlives its maker, so a child removes it, however this process ends. */
static void remove_after_exit(int segment)
{
	int ends[2];
	char byte;

	CHECK(!pipe(ends));
	if (fork())
		return;
	setsid();
	close(ends[1]);
	CHECK(read(ends[0], &byte, 1) == 0);
	_exit(shmctl(segment, IPC_RMID, NULL));
}

FRAME void touch_segment(volatile char *start)
{
	for (long at = 0; at < MIB; at += PAGE)
		start[at] = 1;
}

/* sysv MIB: a System V segment that nobody has attached any more. */
static void sysv(void)
{
	int segment = shmget(IPC_PRIVATE, NUMBER(0) * MIB, 0600);
	char *start;

	CHECK(segment >= 0);
	remove_after_exit(segment);
	start = shmat(segment, NULL, 0);
	CHECK(start != (void *)-1);
	for (long i = 0; i < NUMBER(0); i++) {
		touch_segment(start + i * MIB);
		pace();
	}
	CHECK(!shmdt(start));
}

FRAME void look_for_missing(int directory, const char *name) { CHECK(faccessat(directory, name, F_OK, 0) && errno == ENOENT); }

/* dentries DIRECTORY COUNT: negative dentries, which stay until the directory goes. A tmpfs keeps none. */
static void dentries(void)
{
	int directory = open(args[0], O_RDONLY | O_DIRECTORY);
	char name[32];

	for (long i = 0; i < NUMBER(1); i++) {
		snprintf(name, sizeof(name), "missing%ld", i);
		look_for_missing(directory, name);
		if (i % 1000 == 999)
			pace();
	}
	close(directory);
}

FRAME void add_to_epoll(int loop, int fd)
{
	struct epoll_event wanted = { .events = EPOLLIN };

	CHECK(!epoll_ctl(loop, EPOLL_CTL_ADD, fd, &wanted));
}

/* What `epoll` and `inotify` have opened. */
static int opened[16384];
static size_t opened_count;

static int remember(int fd)
{
	CHECK(fd >= 0 && opened_count < sizeof(opened) / sizeof(*opened));
	return opened[opened_count++] = fd;
}

static void close_opened(void)
{
	while (opened_count)
		CHECK(!close(opened[--opened_count]));
}

/* epoll LOOPS WATCHED: each of the epoll instances watches the same WATCHED descriptors. */
static void epoll(void)
{
	allow_many_descriptors();
	for (long i = 0; i < NUMBER(1); i++)
		remember(eventfd(0, 0));
	for (long i = 0; i < NUMBER(0); i++) {
		int loop = remember(epoll_create1(0));

		for (long j = 0; j < NUMBER(1); j++)
			add_to_epoll(loop, opened[j]);
		pace();
	}
}

FRAME void watch_directory(const char *path) { CHECK(inotify_add_watch(remember(inotify_init()), path, IN_OPEN | IN_CLOSE) >= 0); }
FRAME void raise_events(const char *path) { CHECK(!close(open(path, O_CREAT | O_RDONLY, 0600))); }

/*
 * inotify DIRECTORY INSTANCES EVENTS: instances that nobody reads, with EVENTS events of 256 bytes each
 * (16,384 at most). This process holds them, but a child that holds none allocates them.
 */
static void inotify(void)
{
	char path[4096];
	pid_t neighbour;

	snprintf(path, sizeof(path), "%s/%0200d", args[0], 0);
	for (long i = 0; i < NUMBER(1); i++)
		watch_directory(args[0]);
	neighbour = fork();
	if (neighbour) {
		reap(neighbour);
		return;
	}
	close_opened();
	for (long i = 0; i < NUMBER(2) / 2; i++) {
		raise_events(path);
		if (i % 64 == 63)
			pace();
	}
	_exit(0);
}

static void *sleep_for_good(void *unused)
{
	for (;;)
		pause();
	return unused;
}

FRAME void start_thread(const pthread_attr_t *attributes)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, attributes, sleep_for_good, NULL));
}

/* threads COUNT: each has a stack in the kernel. */
static void threads(void)
{
	pthread_attr_t attributes;

	CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, 256 << 10));
	for (long i = 0; i < NUMBER(0); i++)
		start_thread(&attributes);
}

/* processes COUNT MIB: children that do nothing, and end with this one. They share its MIB of memory. */
static void processes(void)
{
	if (NUMBER(1))
		memset(map_pages(NUMBER(1) * MIB / PAGE, PROT_READ | PROT_WRITE), 1, NUMBER(1) * MIB);
	for (long i = 0; i < NUMBER(0); i++) {
		pid_t child = fork();

		CHECK(child >= 0);
		if (!child) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			sleep_for_good(NULL);
		}
	}
}

/* closed_epoll LOOPS WATCHED: a control. It makes what `epoll` does, and closes all of it. */
static void closed_epoll(void)
{
	epoll();
	close_opened();
}

/* drained_pipe MIB: a control. A child reads all that is written. */
static void drained_pipe(void)
{
	static char portion[65536];
	int ends[2];
	pid_t reader;

	CHECK(!pipe(ends));
	reader = fork();
	if (!reader) {
		close(ends[1]);
		while (read(ends[0], portion, sizeof(portion)) > 0)
			;
		_exit(0);
	}
	for (long i = 0; i < NUMBER(0); i++) {
		fill_pipe(ends[1]);
		pace();
	}
	CHECK(!close(ends[0]) && !close(ends[1]));
	reap(reader);
}

SCENARIOS(S(pipes), S(tcp), S(udp), S(local), S(ring), S(page_tables), S(bpf_arrays), S(bpf_percpu), S(deleted), S(memfd),
	  S(sysv), S(dentries), S(epoll), S(inotify), S(threads), S(processes), S(closed_epoll), S(drained_pipe))
