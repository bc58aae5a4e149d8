/* Files that are renamed and deleted while they have pages in the cache. Each scenario takes a folder. */
#include "work.h"
#include <stdio.h>
#include <sys/stat.h>

static void append(int file, int pages)
{
	static char page[1 << 16];

	/* A write from memory that is not yet mapped adds its page to the cache twice. */
	memset(page, 1, PAGE);
	while (pages--)
		CHECK(write(file, page, PAGE) == (ssize_t)PAGE);
}

static int open_log(const char *name)
{
	int file = open(name, O_RDWR | O_CREAT | O_APPEND, 0600);

	CHECK(file >= 0);
	return file;
}

static void put(const char *name, int pages)
{
	int file = open_log(name);

	append(file, pages);
	close(file);
}

FRAME void rotates(void)
{
	int file;

	CHECK(!chdir(args[0]));
	/* The next file most likely gets this one's inode. */
	put("short.log", 3);
	CHECK(!unlink("short.log"));
	put("next.log", 5);

	put("app.log", 20);
	CHECK(!rename("app.log", "app.log.1"));
	put("app.log.1", 80);
	put("app.log", 40);

	/* These two are not touched under their new names. */
	put("quiet.log", 7);
	CHECK(!rename("quiet.log", "quiet.log.1") && !mkdir("today", 0700));
	put("today/inner.log", 9);
	CHECK(!rename("today", "yesterday"));

	/* Still open, so its pages stay. */
	file = open_log("held.log");
	append(file, 11);
	CHECK(!unlink("held.log"));
	put("held.log", 2);

	put("state", 13);
	put("state.new", 17);
	CHECK(!rename("state.new", "state"));
}

/* Takes a fault on one file under each of two names. */
FRAME void maps_renamed(void)
{
	int file;

	CHECK(!chdir(args[0]));
	file = open_log("before");
	append(file, 1);
	KEEP(*(volatile char *)mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, 0));
	CHECK(!rename("before", "after"));
	KEEP(*(volatile char *)mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, 0));
}

SCENARIOS(S(rotates), S(maps_renamed))
