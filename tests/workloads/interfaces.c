/* Calls whichever of these functions the process's allocator has, and says what it has leaked by them. */
#include "work.h"
#include <dlfcn.h>
#include <stdio.h>
#include <wchar.h>

/*
 * A letter for each argument, as the library's header has them:
 *
 *   s size      c count      w size in words   g size in whole pages   a alignment
 *   0 zero or null   u where to put a size
 *   p a block   o its size   P where a block's address is     R where to put an address
 *   S a string  l a limit    / a path            h a heap      t a thread's heap
 */
static const struct { const char *arguments, *names; } allocating[] = {
	{ "s", "malloc valloc __libc_malloc __libc_valloc mi_malloc mi_zalloc mi_valloc mi_malloc_small mi_zalloc_small "
	       "mi_new mi_new_nothrow" },
	{ "g", "pvalloc __libc_pvalloc mi_pvalloc" },
	{ "s0", "mallocx" },
	{ "sa", "mi_malloc_aligned mi_zalloc_aligned mi_new_aligned mi_new_aligned_nothrow" },
	{ "sa0", "mi_malloc_aligned_at mi_zalloc_aligned_at" },
	{ "ss", "mi_malloc_reserve mi_zalloc_reserve" },
	{ "su", "mi_umalloc mi_umalloc_small mi_uzalloc mi_uzalloc_small" },
	{ "sau", "mi_umalloc_aligned mi_uzalloc_aligned" },
	{ "w", "mi_wmalloc_small mi_wzalloc_small" },
	{ "as", "memalign aligned_alloc __libc_memalign mi_memalign mi_aligned_alloc" },
	{ "Ras", "posix_memalign __posix_memalign mi_posix_memalign" },
	{ "Rus0", "allocm" },
	{ "cs", "calloc __libc_calloc mi_calloc mi_mallocn mi_new_n" },
	{ "csa0", "mi_calloc_aligned mi_calloc_aligned_at" },
	{ "csu", "mi_ucalloc" },
	{ "ps0", "realloc reallocf rallocx __libc_realloc mi_realloc mi_reallocf mi_rezalloc mi_new_realloc" },
	{ "psa0", "mi_realloc_aligned mi_realloc_aligned_at mi_rezalloc_aligned mi_rezalloc_aligned_at" },
	{ "psuu", "mi_urealloc" },
	{ "psauu", "mi_urealloc_aligned" },
	{ "posa0", "mi_rezalloc_sized mi_rezalloc_aligned_sized mi_rezalloc_aligned_at_sized" },
	{ "pcs", "reallocarray mi_reallocarray mi_reallocn mi_recalloc mi_new_reallocn" },
	{ "pcsa0", "mi_recalloc_aligned mi_recalloc_aligned_at mi_aligned_recalloc mi_aligned_offset_recalloc" },
	{ "p0csa0", "mi_recalloc_sized mi_recalloc_aligned_sized mi_recalloc_aligned_at_sized" },
	{ "Pcs", "reallocarr mi_reallocarr" },
	{ "Pus00", "rallocm" },
	{ "S", "strdup mi_strdup mi_mbsdup" },
	{ "Sl", "strndup mi_strndup" },
	{ "/0", "mi_realpath" },
	{ "hs", "mi_heap_malloc mi_heap_zalloc mi_heap_malloc_small mi_heap_zalloc_small mi_heap_alloc_new" },
	{ "hsa0", "mi_heap_malloc_aligned mi_heap_malloc_aligned_at mi_heap_zalloc_aligned mi_heap_zalloc_aligned_at" },
	{ "hcsa0", "mi_heap_calloc mi_heap_mallocn mi_heap_alloc_new_n mi_heap_calloc_aligned mi_heap_calloc_aligned_at" },
	{ "hpsa0", "mi_heap_realloc mi_heap_reallocf mi_heap_rezalloc mi_heap_realloc_aligned mi_heap_realloc_aligned_at "
		   "mi_heap_rezalloc_aligned mi_heap_rezalloc_aligned_at" },
	{ "hposa0", "mi_heap_rezalloc_sized mi_heap_rezalloc_aligned_sized mi_heap_rezalloc_aligned_at_sized" },
	{ "hpcsa0", "mi_heap_reallocn mi_heap_recalloc mi_heap_recalloc_aligned mi_heap_recalloc_aligned_at" },
	{ "hp0csa", "mi_heap_recalloc_sized mi_heap_recalloc_aligned_sized" },
	{ "hS", "mi_heap_strdup" },
	{ "hSl", "mi_heap_strndup" },
	{ "h/0", "mi_heap_realpath" },
	{ "tsa", "mi_theap_malloc mi_theap_zalloc mi_theap_malloc_small mi_theap_zalloc_small mi_theap_malloc_aligned "
		 "mi_theap_zalloc_aligned mi_theap_alloc_new mi_theap_alloc_new_nothrow" },
	{ "tw", "mi_theap_wmalloc_small mi_theap_wzalloc_small" },
	{ "tcs", "mi_theap_calloc mi_theap_alloc_new_n" },
	{ "tpsa", "mi_theap_realloc mi_theap_rezalloc mi_theap_realloc_aligned" },
	{ "tposa", "mi_theap_rezalloc_sized mi_theap_rezalloc_aligned_sized" },
}, freeing[] = {
	{ "p0", "free cfree vfree dallocx dallocm __libc_free __libc_cfree mi_free mi_cfree mi_free_small "
		"mi_free_small_nonnull mi_free_small_local mi_free_small_local_nonnull" },
	{ "po0", "free_sized sdallocx mi_free_size mi_free_sized" },
	{ "pu", "mi_ufree" },
};

/* They vary, because a call from the same place and of the same size as the last can look like its tail call. */
#define TURN (leaked_blocks % 4)
#define SIZE (64 * (TURN + 1))
#define OLD_SIZE 24ul
#define COUNT 3ul
#define LIMIT (70 + TURN)

typedef uintptr_t word;
typedef word any_function(word, word, word, word, word, word);

static word heap, thread_heap, (*heap_malloc)(word, size_t);
static size_t leaked_bytes, leaked_blocks;
static char text[200];

/* Returns the size of the block that the call asks for. */
FRAME static size_t call(any_function *function, const char *letters)
{
	size_t size = 0, items = 1, unused;
	word words[6] = {};
	void *block;

	for (int i = 0; letters[i]; i++) {
		switch (letters[i]) {
		case 's': words[i] = size = SIZE; break;
		case 'g': words[i] = size = PAGE * (TURN + 1); break;
		case 'c': words[i] = items = COUNT; break;
		case 'w': words[i] = (size = SIZE) / sizeof(word); break;
		case 'a': words[i] = 64; break;
		case 'u': words[i] = (word)&unused; break;
		case 'p': words[i] = i ? heap_malloc(heap, OLD_SIZE) : (word)malloc(OLD_SIZE); break;
		case 'o': words[i] = OLD_SIZE; break;
		case 'P': block = malloc(OLD_SIZE); /* falls through */
		case 'R': words[i] = (word)&block; break;
		case 'S': words[i] = (word)(text + TURN); size = strlen(text + TURN) + 1; break;
		case 'l': words[i] = LIMIT; size = LIMIT + 1; break;
		case '/': words[i] = (word)(TURN % 2 ? "/" : "/proc"); size = TURN % 2 ? 2 : 6; break;
		case 'h': words[i] = heap; break;
		case 't': words[i] = thread_heap; break;
		}
	}
	KEEP(function(words[0], words[1], words[2], words[3], words[4], words[5]));
	return size * items;
}

static void *file_of(void *function)
{
	Dl_info info;

	CHECK(dladdr(function, &info));
	return info.dli_fbase;
}

static void call_each(const char *names, const char *letters, int leaks)
{
	while (*names) {
		size_t length = strcspn(names, " ");
		char name[64] = {};
		any_function *function = dlsym(RTLD_DEFAULT, memcpy(name, names, length));

		if (function && file_of(function) == file_of(dlsym(RTLD_DEFAULT, "malloc"))) {
			leaked_bytes += call(function, letters);
			leaked_blocks += leaks;
		}
		names += length + (names[length] == ' ');
	}
}

static word call_if_there(const char *name, word argument)
{
	word (*function)(word) = dlsym(RTLD_DEFAULT, name);

	return function ? function(argument) : 0;
}

static void everything(void)
{
	char line[64];

	memset(text, 'x', sizeof(text) - 1);
	heap = call_if_there("mi_heap_new", 0);
	/* A heap resizes only its own blocks. */
	heap_malloc = dlsym(RTLD_DEFAULT, "mi_heap_malloc");
	thread_heap = call_if_there("mi_heap_theap", heap);
	for (size_t i = 0; i < sizeof(allocating) / sizeof(*allocating); i++)
		call_each(allocating[i].names, allocating[i].arguments, 1);
	for (size_t i = 0; i < sizeof(freeing) / sizeof(*freeing); i++)
		call_each(freeing[i].names, freeing[i].arguments, 0);
	snprintf(line, sizeof(line), "leaked %zu %zu\n", leaked_bytes, leaked_blocks);
	say(line);
}

/* The original is on a page that the process has yet to touch. */
FRAME static void untouched_string(void)
{
	int file = memfd_create("text", 0);

	CHECK(write(file, "seven..", 8) == 8);
	KEEP(strdup(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, file, 0)));
}

FRAME static void wide_string(void)
{
	call_if_there("mi_wcsdup", (word)L"wide");
	NO_TAIL();
}

static void destroyed_heap(void)
{
	heap = call_if_there("mi_heap_new", 0);
	call_each("mi_heap_malloc", "hs", 1);
	call_if_there("mi_heap_destroy", heap);
}

static void (*open_plugin(void))(void)
{
	void *library = dlopen(args[0], RTLD_NOW);

	CHECK(library);
	return dlsym(library, "plugin");
}

FRAME static void loads(void)
{
	void (*plugin)(void) = open_plugin();

	step();
	plugin();
	NO_TAIL();
}

/* Puts an anonymous copy in the place of the plugin's code, which is within one page. */
static void moves(void)
{
	void (*plugin)(void) = open_plugin();
	char *code = (char *)((word)plugin & -PAGE), *copy = memcpy(map_pages(1, PROT_READ | PROT_WRITE), code, PAGE);

	CHECK(!mprotect(copy, PAGE, PROT_READ | PROT_EXEC));
	CHECK(mremap(copy, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, code) == code);
	step();
	plugin();
}

/* Maps a library as code without loading it, for which it may need a newer C library. */
static void maps(void)
{
	CHECK(mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(args[0], O_RDONLY), 0) != MAP_FAILED);
	step();
}

SCENARIOS(S(everything), S(untouched_string), S(wide_string), S(destroyed_heap), S(loads), S(moves), S(maps))
