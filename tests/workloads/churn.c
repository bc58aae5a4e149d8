/* Changes the kernel's lists as fast as it can, around some files that stay. */
#include "work.h"
#include <sched.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>

/* It has one page. */
static void write_file(const char *format, long number)
{
	char path[64];
	int fd;

	snprintf(path, sizeof(path), format, number);
	unlink(path);
	fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
	CHECK(fd >= 0 && write(fd, "x", 1) == 1 && !close(fd));
}

static void mount_and_unmount(void)
{
	CHECK(!mount("none", "mounted", "tmpfs", 0, NULL));
	write_file("mounted/%ld", 0);
	CHECK(!umount2("mounted", MNT_DETACH));
}

static void open_and_close(void)
{
	struct epoll_event wanted = { .events = EPOLLIN };
	int loop = epoll_create1(0), pair[2], ends[2];

	CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) && !pipe(ends));
	CHECK(write(pair[0], "x", 1) == 1 && write(ends[1], "x", 1) == 1);
	CHECK(!epoll_ctl(loop, EPOLL_CTL_ADD, pair[1], &wanted) && !epoll_ctl(loop, EPOLL_CTL_ADD, ends[0], &wanted));
	CHECK(!(close(pair[0]) | close(pair[1]) | close(ends[0]) | close(ends[1]) | close(loop)));
}

/*
 * around DIRECTORY COUNT: in a tmpfs that only this process sees there, steady/ has COUNT files of one
 * page each. As many others come and go, as do mounts, sockets and pipes, until it is killed.
 */
static void around(void)
{
	long count = NUMBER(1);

	CHECK(!unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	CHECK(!mount("none", args[0], "tmpfs", 0, NULL) && !chdir(args[0]));
	CHECK(!mkdir("steady", 0700) && !mkdir("passing", 0700) && !mkdir("mounted", 0700));
	for (long i = 0; i < count; i++) {
		write_file("steady/%ld", i);
		write_file("passing/%ld", i);
	}
	step();
	for (long round = 0;; round++) {
		/* A step that is prime takes them from all over the list. */
		write_file("passing/%ld", round * 7919 % count);
		open_and_close();
		if (round % 256 == 0)
			mount_and_unmount();
	}
}

SCENARIOS(S(around))
