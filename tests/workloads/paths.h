/* Each path in these programs ends in ITEMS blocks of PAYLOAD bytes. */
#pragma once
#include "work.h"

enum { ITEMS = 40, PAYLOAD = 50000 };

static inline char *payload(void) { return (char *)memset(malloc(PAYLOAD), 'p', PAYLOAD); }

/* Both source files of the C program describe this. */
struct item {
	long id;
	struct item *next;
	char *text;
};

/* Only paths_store.c says what is in it. */
struct store;
struct store *open_store(void);
