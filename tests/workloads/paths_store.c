/* The second source file of paths.c. */
#include "paths.h"

struct store {
	int version;
	struct item *items;
};

/* paths.c has another structure of this name and size. */
struct node {
	char *value;
	long weight;
};

struct node *store_node;
struct item *store_item;

struct store *open_store(void)
{
	struct store *store = calloc(1, sizeof(*store));

	for (int i = 0; i < ITEMS; i++) {
		struct item *item = malloc(sizeof(*item));

		*item = (struct item){ i, store->items, payload() };
		store->items = item;
	}
	return store;
}
