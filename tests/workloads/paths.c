/* Holds memory through each kind of declaration that C has. */
#include "paths.h"

struct node {
	long weight;
	char *key;
};

typedef struct {
	long used;
	struct item **table;
} dict;

struct db {
	long id;
	dict *const volatile dict;
};

struct row {
	long count;
	char *cells[];
};

struct old_row {
	long count;
	char *cells[1];
};

/* A pointer to it may lead to the larger structure below. */
struct object {
	long references;
	char *class_name;
};

struct pair {
	struct object base;
	long number;
	char *other;
};

typedef struct buffer_s { wchar_t *wide; } buffer_t;

struct server {
	buffer_t *buffer;
	unsigned ready : 1;
	void (*on_close)(void);
	struct db *db;
	struct store *store;
	struct row *row;
	struct old_row *old_row;
	struct { long used; char *name; } slots[2][ITEMS / 2];
	struct { char *anonymous; };
	union { long number; char *text; } either;
	union { struct item *item; struct row *row; } unsure;
	union { struct item *left; struct row *right; };
	void *context;
	struct item **last_link;
} server;

/* Each value is a block of a cell's size, so without types it looks like one more cell. */
struct cell {
	struct cell *next;
	void *value;
} *cells;

struct node *node;
struct object *object;
struct pair *pair;
__thread char *scratch[ITEMS];
__thread struct item *current;

/* It has two names. */
char *__spare;
extern char *spare __attribute__((alias("__spare")));

static FRAME void remember(int index)
{
	static char *cache[ITEMS];

	KEEP(&cache[0])[index] = payload();
}

static FRAME void add_cell(void)
{
	struct cell *cell = malloc(sizeof(*cell));
	char **value = calloc(1, sizeof(*cell));

	value[1] = payload();
	*cell = (struct cell){ cells, value };
	cells = cell;
}

static FRAME void fill(void)
{
	server.db = calloc(ITEMS, sizeof(struct db));
	server.store = open_store();
	server.row = calloc(1, sizeof(struct row) + ITEMS * sizeof(char *));
	server.old_row = calloc(1, sizeof(struct old_row) + ITEMS * sizeof(char *));
	for (int i = 0; i < ITEMS; i++) {
		dict *keys = calloc(1, sizeof(dict));

		keys->table = calloc(4, sizeof(struct item *));
		keys->table[i % 4] = calloc(1, sizeof(struct item));
		keys->table[i % 4]->text = payload();
		memcpy(&server.db[i], &(struct db){ i, keys }, sizeof(struct db));
		server.row->cells[i] = payload();
		KEEP(&server.old_row->cells[0])[i] = payload();
		server.slots[i % 2][i / 2].name = payload();
		scratch[i] = payload();
		add_cell();
		remember(i);
	}
}

int main(void)
{
	step();
	fill();
	step();
}
