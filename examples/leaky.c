/* Loses one 1,000-byte buffer in three of its requests. */
#include <stdio.h>
#include <stdlib.h>

static char *load(int id)
{
	char *buffer = malloc(1000);

	snprintf(buffer, 1000, "record %d", id);
	return buffer;
}

static int handle(int id)
{
	char *record = load(id);

	if (id % 4 == 3)
		return -1; /* the leak: an error path that forgets the record */
	free(record);
	return 0;
}

int main(void)
{
	int failures = 0;

	for (int id = 0; id < 12; id++)
		failures += handle(id) < 0;
	return failures != 3;
}
