/* Leaks GLib's list nodes, which before 2.76 come from slabs of its own. */
#include "work.h"

struct list;
struct list *g_list_prepend(struct list *list, void *data);
void g_list_free(struct list *list);
void g_list_free_1(struct list *node);

/* g_list_free releases the nodes as one chain. */
FRAME static void tidy(void)
{
	struct list *list = NULL;

	for (int i = 0; i < 7; i++)
		list = g_list_prepend(list, NULL);
	g_list_free(list);
	g_list_free_1(g_list_prepend(NULL, NULL));
	NO_TAIL();
}

FRAME static void careless(void)
{
	KEEP(g_list_prepend(NULL, NULL));
}

FRAME static void lists(void)
{
	for (int i = 0; i < 40; i++) {
		careless();
		tidy();
	}
	NO_TAIL();
}

SCENARIOS(S(lists))
