/* Programs that a tracer can easily harm. */
#include "work.h"
#include <link.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <termios.h>

extern char etext[], _init[];

FRAME static void after_the_move(void)
{
	for (int i = 0; i < 60; i++)
		KEEP(malloc(1001));
	map_pages(16, PROT_READ | PROT_WRITE)[0] = 1;
}

/* Replaces code by a copy, as programs do to have it on huge pages. It is anonymous unless args[0] names a file. */
static void move_code(char *first, char *end)
{
	char *start = (char *)((uintptr_t)first & -PAGE);
	size_t pages = (end - start + PAGE - 1) / PAGE, bytes = pages * PAGE;
	char *copy = map_pages(pages, PROT_READ | PROT_WRITE);

	if (args[0]) {
		int file = strcmp(args[0], "memfd") ? open(args[0], O_RDWR | O_CREAT, 0700) : memfd_create("text", 0);

		CHECK(write(file, start, bytes) == bytes);
		CHECK(mmap(start, bytes, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, file, 0) == start);
		return;
	}
	memcpy(copy, start, bytes);
	CHECK(!mprotect(copy, bytes, PROT_READ | PROT_EXEC));
	CHECK(mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
}

FRAME static void moves_its_text(void)
{
	move_code(_init, etext);
	step();
	after_the_move();
	NO_TAIL();
}

static int move_if_libc(struct dl_phdr_info *file, size_t size, void *unused)
{
	for (int i = 0; i < file->dlpi_phnum && strstr(file->dlpi_name, "/libc."); i++) {
		const ElfW(Phdr) *segment = &file->dlpi_phdr[i];
		char *start = (char *)(file->dlpi_addr + segment->p_vaddr);

		if (segment->p_type == PT_LOAD && segment->p_flags & PF_X) {
			move_code(start, start + segment->p_memsz);
			return 1;
		}
	}
	return 0;
}

static void moves_its_library(void)
{
	CHECK(dl_iterate_phdr(move_if_libc, NULL));
	after_the_move();
}

static void has_a_child_that_moves_code(void)
{
	pid_t child = fork();

	if (!child) {
		if (!dl_iterate_phdr(move_if_libc, NULL))
			move_code(_init, etext);
		after_the_move();
		_exit(0);
	}
	reap(child);
	KEEP(malloc(77));
}

/* Starts a child that sends this process a signal that it ignores, over and over. */
static pid_t start_pestering(void)
{
	pid_t parent = getpid(), child = fork();

	while (!child) {
		if (kill(parent, SIGWINCH))
			_exit(0);
		usleep(20000);
	}
	return child;
}

/* If each signal started these waits anew, they would never end. */
static void waits_time_out(void)
{
	struct timeval limit = { 0, 300000 };
	pid_t pest = start_pestering();
	struct epoll_event event;
	int pair[2];
	char byte;

	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair) && !setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)));
	CHECK(recv(pair[0], &byte, 1, 0) == -1 && errno == EAGAIN);
	CHECK(epoll_wait(epoll_create1(0), &event, 1, 300) == 0);
	CHECK(syscall(SYS_epoll_pwait2, epoll_create1(0), &event, 1, &(struct timespec){ 0, 300000000 }, NULL, 8) == 0 ||
	      errno == ENOSYS);
	kill(pest, SIGKILL);
}

static unsigned char sent[1 << 20], received[sizeof(sent)];

static void transfers_are_whole(void)
{
	pid_t pest = start_pestering(), peer;
	int pair[2], ends[2];

	for (size_t i = 0; i < sizeof(sent); i++)
		sent[i] = i % 251;
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair) && !pipe(ends));
	peer = fork();
	if (!peer) {
		CHECK(write(pair[1], sent, 5) == 5 && !usleep(200000) && write(pair[1], sent + 5, 5) == 5 && !usleep(200000));
		CHECK(recv(pair[1], received, sizeof(sent), MSG_WAITALL) == sizeof(sent) && !memcmp(sent, received, sizeof(sent)));
		usleep(200000);
		memset(received, 0, sizeof(received));
		for (size_t done = 0; done < sizeof(sent);)
			done += read(ends[0], received + done, sizeof(sent) - done);
		_exit(memcmp(sent, received, sizeof(sent)) != 0);
	}
	CHECK(recv(pair[0], received, 10, MSG_WAITALL) == 10 && !memcmp(sent, received, 10));
	CHECK(write(pair[0], sent, sizeof(sent)) == sizeof(sent));
	CHECK(write(ends[1], sent, sizeof(sent)) == sizeof(sent));
	reap(peer);
	kill(pest, SIGKILL);
}

/* With an argument it writes to the master side, which cannot be opened a second time. */
static void a_write_to_a_terminal_is_whole(void)
{
	int master = posix_openpt(O_RDWR | O_NOCTTY), terminal, written, other;
	pid_t pest = start_pestering(), reader;
	struct termios mode;

	for (size_t i = 0; i < sizeof(sent); i++)
		sent[i] = i % 251;
	CHECK(master >= 0 && !unlockpt(master));
	terminal = open(ptsname(master), O_RDWR | O_NOCTTY);
	CHECK(!tcgetattr(terminal, &mode));
	cfmakeraw(&mode);
	CHECK(!tcsetattr(terminal, TCSANOW, &mode));
	written = args[0] ? master : terminal;
	other = args[0] ? terminal : master;
	reader = fork();
	if (!reader) {
		close(written);
		usleep(200000);
		for (ssize_t done = 0, count; done < sizeof(sent); done += count)
			CHECK((count = read(other, received + done, sizeof(sent) - done)) > 0);
		_exit(memcmp(sent, received, sizeof(sent)) != 0);
	}
	CHECK(write(written, sent, sizeof(sent)) == sizeof(sent));
	reap(reader);
	kill(pest, SIGKILL);
}

union room_for_descriptor {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

/* With an argument it has room for a descriptor. */
static void a_message_is_whole(void)
{
	union room_for_descriptor room;
	struct msghdr message = { .msg_iov = &(struct iovec){ received, 10 }, .msg_iovlen = 1 };
	pid_t pest = start_pestering(), peer;
	int pair[2];

	if (args[0]) {
		message.msg_control = &room;
		message.msg_controllen = sizeof(room);
	}
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	peer = fork();
	if (!peer)
		_exit(write(pair[1], "first", 5) != 5 || usleep(200000) || write(pair[1], "later", 5) != 5);
	CHECK(recvmsg(pair[0], &message, MSG_WAITALL) == 10 && !memcmp(received, "firstlater", 10));
	reap(peer);
	kill(pest, SIGKILL);
}

/* The descriptor comes with the second half of the bytes. */
static void a_descriptor_arrives(void)
{
	union room_for_descriptor room = { .header = { .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS } };
	struct iovec rest = { "later", 5 };
	struct msghdr message = { .msg_iov = &rest, .msg_iovlen = 1, .msg_control = &room, .msg_controllen = sizeof(room) };
	pid_t pest = start_pestering(), peer;
	int pair[2];

	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	memcpy(CMSG_DATA(&room.header), &pair[1], sizeof(int));
	peer = fork();
	if (!peer)
		_exit(write(pair[1], "first", 5) != 5 || usleep(200000) || sendmsg(pair[1], &message, 0) != 5);
	for (ssize_t done = 0, count; done < 10; done += count) {
		rest = (struct iovec){ received + done, 10 - done };
		message.msg_controllen = sizeof(room);
		CHECK((count = recvmsg(pair[0], &message, MSG_WAITALL)) > 0);
	}
	CHECK(message.msg_controllen == sizeof(room) && !memcmp(received, "firstlater", 10));
	reap(peer);
	kill(pest, SIGKILL);
}

/* The kernel ends a call at a descriptor, whatever bytes follow. A signal that comes just then must not change that. */
static void a_descriptor_ends_a_message(void)
{
	enum { ROUNDS = 1000 };
	union room_for_descriptor room = { .header = { .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS } };
	struct iovec bytes = { "first", 5 };
	struct msghdr message = { .msg_iov = &bytes, .msg_iovlen = 1, .msg_control = &room, .msg_controllen = sizeof(room) };
	int pair[2];
	pid_t peer;

	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	memcpy(CMSG_DATA(&room.header), &pair[1], sizeof(int));
	peer = fork();
	if (!peer) {
		pid_t receiver = getppid();

		for (int round = 0; round < ROUNDS; round++) {
			usleep(1000);
			CHECK(sendmsg(pair[1], &message, 0) == 5 && !kill(receiver, SIGWINCH));
			CHECK(write(pair[1], "later", 5) == 5 && read(pair[1], received, 1) == 1);
		}
		_exit(0);
	}
	bytes = (struct iovec){ received, 10 };
	for (int round = 0; round < ROUNDS; round++) {
		message.msg_controllen = sizeof(room);
		CHECK(recvmsg(pair[0], &message, MSG_WAITALL) == 5 && message.msg_controllen == sizeof(room));
		CHECK(!close(*(int *)CMSG_DATA(&room.header)));
		CHECK(read(pair[0], received, 5) == 5 && write(pair[0], "", 1) == 1);
	}
	reap(peer);
}

static void *write_all_at_once(void *socket)
{
	CHECK(write(*(int *)socket, sent, sizeof(sent)) == sizeof(sent));
	return NULL;
}

/* Several threads each stay in one blocking write, from before the step until after it. */
static void writes_until_told(void)
{
	enum { WRITERS = 4 };
	pthread_t writers[WRITERS];
	int pairs[WRITERS][2];

	for (size_t i = 0; i < sizeof(sent); i++)
		sent[i] = i % 251;
	for (int i = 0; i < WRITERS; i++) {
		CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pairs[i]));
		CHECK(!pthread_create(&writers[i], NULL, write_all_at_once, pairs[i]));
		CHECK(recv(pairs[i][1], received, 1, MSG_PEEK) == 1);
	}
	step();
	for (int i = 0; i < WRITERS; i++) {
		for (size_t done = 0; done < sizeof(sent);)
			done += read(pairs[i][1], received + done, sizeof(sent) - done);
		CHECK(!memcmp(sent, received, sizeof(sent)) && !pthread_join(writers[i], NULL));
	}
}

static void on_signal(int signal) {}

/* Does each thing at which a traced process stops. */
static void makes_every_stop(void)
{
	pid_t child;

	signal(SIGUSR1, on_signal);
	raise(SIGUSR1);
	child = fork();
	if (!child)
		_exit(execle("/proc/self/exe", "child", "nothing", NULL, (char *[]){ NULL }));
	reap(child);
	KEEP(malloc(77));
}

static void nothing(void) {}

SCENARIOS(S(moves_its_text), S(moves_its_library), S(has_a_child_that_moves_code),
	  S(waits_time_out), S(transfers_are_whole), S(a_write_to_a_terminal_is_whole), S(a_message_is_whole),
	  S(a_descriptor_arrives), S(a_descriptor_ends_a_message), S(writes_until_told), S(makes_every_stop), S(nothing))
