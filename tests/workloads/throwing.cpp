// Calls of operator new that do not return. Each scenario checks that it went as it does untraced.
#include "work.h"
#include <csetjmp>
#include <new>

#define TOO_MUCH (1ul << 60)

static int handled, cleaned_up;

struct Guard {
	~Guard() { cleaned_up++; }
};

#ifdef BUDGET
// Its own operator new throws once a budget is spent. One nothrow form is exempt, and the other calls the plain one.
static char arena[1 << 20];
static size_t used;
static volatile size_t releases;

FRAME static void *take(size_t size) { return arena + (used += size) - size; }

FRAME void *operator new(size_t size)
{
	if (size > 64 * 1024 - used)
		throw std::bad_alloc();
	return KEEP(take(size));
}

FRAME void *operator new[](size_t size) { return KEEP(operator new(size)); }
FRAME void *operator new(size_t size, const std::nothrow_t &) noexcept { return KEEP(take(size + 16 * releases)); }

FRAME static void *try_new(size_t size) noexcept
{
	try {
		return operator new[](size);
	} catch (...) {
		return nullptr;
	}
}

FRAME void *operator new[](size_t size, const std::nothrow_t &) noexcept { return KEEP(try_new(size)); }
FRAME void operator delete(void *) noexcept { releases = releases + 1; }
FRAME void operator delete(void *, size_t) noexcept { releases = releases + 1; }
#endif

// 64 blocks of 1 KiB.
extern "C" FRAME void spends_its_budget()
{
	int rows = 0;

	KEEP(new (std::nothrow) char[KEEP(1024)]);
	try {
		for (rows = 1; rows < 300; rows++)
			KEEP(new char[KEEP(1024)]);
	} catch (const std::bad_alloc &) {
	}
	CHECK(rows == 64 && !KEEP(new (std::nothrow) char[KEEP(1)]));
}

FRAME static void ask_for_too_much()
{
	Guard guard;

	KEEP(new char[KEEP(TOO_MUCH)]);
	CHECK(false);
}

// The values stay in the registers that a callee has to keep, and the unwinder has to restore.
FRAME static void catch_a_number()
{
	long a = KEEP(1), b = KEEP(2), c = KEEP(3), d = KEEP(4), e = KEEP(5);

	try {
		KEEP(operator new(KEEP(TOO_MUCH)));
		CHECK(false);
	} catch (int number) {
		CHECK(number == 7 && KEEP(a) == 1 && KEEP(b) == 2 && KEEP(c) == 3 && KEEP(d) == 4 && KEEP(e) == 5);
	}
}

static void throw_a_number()
{
	handled++;
	throw 7;
}

static jmp_buf way_out;

static void jump_out()
{
	handled++;
	longjmp(way_out, 1);
}

static void be_cancelled()
{
	handled++;
	pthread_cancel(pthread_self());
	pthread_testcancel();
	CHECK(false);
}

static void *fail_on_a_thread(void *)
{
	Guard guard;

	ask_for_too_much();
	return nullptr;
}

// 1 block of 11 bytes.
extern "C" FRAME void handlers_never_return()
{
	std::set_new_handler(throw_a_number);
	catch_a_number();
	try {
		ask_for_too_much();
	} catch (int) {
	}
	CHECK(handled == 2 && cleaned_up == 1);

	std::set_new_handler(jump_out);
	if (!setjmp(way_out))
		KEEP(operator new(KEEP(TOO_MUCH)));
	CHECK(handled == 3);

	std::set_new_handler(be_cancelled);
	in_threads(1, fail_on_a_thread);
	CHECK(handled == 4 && cleaned_up == 3);
	KEEP(new char[11]);
}

SCENARIOS(S(spends_its_budget), S(handlers_never_return))
