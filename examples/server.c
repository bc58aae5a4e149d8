/*
 * A threaded server with a bounded cache, a pool of buffers and one slow leak. It makes its
 * own load, and runs for the given number of seconds.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORKERS 4
#define CACHE_ENTRIES 256
#define POOL_BUFFERS 64

struct session {
	long id;
	char *token;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *cache[CACHE_ENTRIES], *pool[POOL_BUFFERS];
static int pooled;
static long requests;

static void cache_page(long id)
{
	char **entry = &cache[id % CACHE_ENTRIES];

	free(*entry);
	*entry = calloc(1, 16384);
}

/* The pool fills, is trimmed, and fills again. */
static void pool_buffer(void)
{
	if (pooled == POOL_BUFFERS) {
		while (pooled)
			free(pool[--pooled]);
	}
	pool[pooled++] = calloc(1, 65536);
}

static struct session *open_session(long id)
{
	struct session *session = malloc(sizeof(*session));

	session->id = id;
	session->token = malloc(48);
	snprintf(session->token, 48, "token-%ld", id);
	return session;
}

static void close_session(struct session *session)
{
	if (session->id % 10) /* the leak: every tenth session keeps its token */
		free(session->token);
	free(session);
}

static void *serve(void *unused)
{
	for (;;) {
		struct session *session;

		pthread_mutex_lock(&lock);
		session = open_session(requests++);
		cache_page(session->id);
		pool_buffer();
		pthread_mutex_unlock(&lock);
		usleep(2000);
		close_session(session);
	}
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t worker;

	for (int i = 0; i < WORKERS; i++)
		pthread_create(&worker, NULL, serve, NULL);
	sleep(argc > 1 ? atoi(argv[1]) : 60);
	return 0;
}
