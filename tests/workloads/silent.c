/*
 * A program that has mapped a file from a FUSE file system of its own, whose server falls silent.
 * args[0] is an empty folder to mount it on, and args[1] is the file that it serves under any name. With an args[2], the
 * server still says that it is there when it is asked, as one does whose storage has hung.
 */
#include "work.h"
#include <linux/fuse.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>

/* The server's memory is shared for these. */
static volatile struct { int is_silent, unanswered; } *shared;
static pid_t server;
static char *mapped;

static void reply(int device, uint64_t request, int error, void *body, size_t bytes)
{
	struct fuse_out_header header = { sizeof(header) + bytes, -error, request };

	KEEP(writev(device, (struct iovec[]){ { &header, sizeof(header) }, { body, bytes } }, 2));
}

/* Once silent, it still takes requests. The kernel lets no signal end the wait for one that has been taken. */
static void serve(int device)
{
	static char buffer[1 << 18], data[1 << 18];
	struct fuse_in_header *request = (void *)buffer;
	struct fuse_read_in *part = (void *)(request + 1);
	int file = open(args[1], O_RDONLY), failed_reads = 0;
	struct fuse_attr attributes = { .ino = 2, .size = lseek(file, 0, SEEK_END), .mode = S_IFREG | 0755, .nlink = 1 };

#define REPLY(...) reply(device, request->unique, 0, &(__VA_ARGS__), sizeof(__VA_ARGS__))
	while (read(device, buffer, sizeof(buffer)) > 0) {
		if (shared->is_silent && request->opcode == FUSE_READ && !failed_reads++)
			reply(device, request->unique, EIO, NULL, 0);
		else if (shared->is_silent && !(args[2] && request->opcode == FUSE_STATFS))
			shared->unanswered++;
		else if (request->opcode == FUSE_INIT)
			REPLY((struct fuse_init_out){ .major = 7, .minor = 31, .max_write = 4096 });
		else if (request->opcode == FUSE_LOOKUP)
			REPLY((struct fuse_entry_out){ .nodeid = 2, .attr = attributes });
		else if (request->opcode == FUSE_GETATTR && request->nodeid == 2)
			REPLY((struct fuse_attr_out){ .attr = attributes });
		else if (request->opcode == FUSE_OPEN)
			REPLY((struct fuse_open_out){ 0 });
		else if (request->opcode == FUSE_STATFS)
			REPLY((struct fuse_statfs_out){ 0 });
		else if (request->opcode == FUSE_READ)
			reply(device, request->unique, 0, data, pread(file, data, part->size, part->offset));
		else
			reply(device, request->unique, request->opcode == FUSE_FLUSH ? 0 : ENOSYS, NULL, 0);
	}
}

static void map_from_server(int protection)
{
	int device = open("/dev/fuse", O_RDWR), file;
	char text[4096];

	shared = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	snprintf(text, sizeof(text), "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device);
	CHECK(!unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	CHECK(!mount("silent", args[0], "fuse", 0, text));
	server = fork();
	if (!server) {
		/* Its end fails every request, so nothing waits for ever if a test fails. */
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		alarm(120);
		serve(device);
		_exit(0);
	}
	close(device);
	snprintf(text, sizeof(text), "%s/served.so", args[0]);
	file = open(text, O_RDONLY);
	mapped = mmap(NULL, PAGE, protection, MAP_PRIVATE, file, 0);
	CHECK(mapped != MAP_FAILED && !close(file));
}

static void end_server(void) { CHECK(!kill(server, SIGKILL) && waitpid(server, NULL, 0) == server); }

FRAME static void leaks(void) { KEEP(malloc(1000)); }

/* It has a step before the server falls silent, and one after. */
static void has_code_from_it(void)
{
	map_from_server(PROT_READ | PROT_EXEC);
	step();
	shared->is_silent = 1;
	leaks();
	step();
	end_server();
}

/* The kernel drops the memory map's lock while it waits for a page, but not at its second try, so the first must fail. */
static void *reads_the_page(void *unused)
{
	int ends[2];

	while (!shared->is_silent)
		usleep(1000);
	/* Unlike a plain read of the page, this raises no SIGBUS when the server ends. */
	CHECK(!pipe(ends) && write(ends[1], mapped, 1) < 0);
	return NULL;
}

static volatile pid_t mapper;

/* Behind a writer, no more readers get the lock. */
static void *protects_the_page(void *unused)
{
	mapper = gettid();
	while (!shared->unanswered)
		usleep(1000);
	KEEP(mprotect(mapped, PAGE, PROT_NONE));
	return NULL;
}

static int is_stuck(const char *path)
{
	char text[256] = "";
	int file = open(path, O_RDONLY);

	CHECK(read(file, text, sizeof(text) - 1) > 0 && !close(file));
	return strstr(text, ") D ") != NULL;
}

/* The same two steps. */
static void has_its_map_locked(void)
{
	pthread_t reader, writer;
	char path[64];

	map_from_server(PROT_READ);
	step();
	CHECK(!pthread_create(&reader, NULL, reads_the_page, NULL) && !pthread_create(&writer, NULL, protects_the_page, NULL));
	while (!mapper)
		usleep(1000);
	snprintf(path, sizeof(path), "/proc/self/task/%d/stat", mapper);
	/* A page fault could have to wait for the lock, so the pages that are needed from here on are touched now. */
	is_stuck(path);
	usleep(1000);
	kill(server, 0);
	shared->is_silent = 1;
	while (!shared->unanswered || !is_stuck(path))
		usleep(1000);
	step();
	end_server();
	CHECK(!pthread_join(reader, NULL) && !pthread_join(writer, NULL));
}

SCENARIOS(S(has_code_from_it), S(has_its_map_locked))
