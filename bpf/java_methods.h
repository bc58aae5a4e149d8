/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Identifies a method of HotSpot's, and sends what names it. src/runtimes/java/methods.rs reads that. */
#pragma once

/* The most of a table of lines that is sent. Other tables follow it, and only its content tells where it ends. */
#define MOST_LINE_BYTES 16384

/* What the walk keeps in walk->generated.scratch. */
struct java_step {
	u64 blob;		/* the CodeBlob that the frame's code is in, */
	u64 header[64];		/* and a copy of its start */
	u64 segment;		/* how far the search for it has come */
	u64 pc_offset, low, high;	/* the search for a PcDesc */
	u64 scope;		/* the offset of the next scope to decode; 0 after the outermost */
	u64 stream;		/* the address of its next number */
	u64 method, bci;
	u64 const_method, pool, class_name, name, lines, line_bytes;
	u64 method_head[8], line_head[8];
};

static __always_inline struct java_step *java_step_of(struct walk *walk)
{
	_Static_assert(sizeof(struct java_step) <= sizeof(walk->generated.scratch), "the scratch space is too small");
	return (void *)walk->generated.scratch;
}

/* Of up to 8 bytes. 0 if it cannot be read. */
__noinline u64 user_number(u64 address, u64 bytes)
{
	u64 number = 0;

	bpf_probe_read_user(&number, ((bytes - 1) & 7) + 1, (void *)address);
	return number;
}

/* The bytes of a copy from an offset up to the end of its word. Only a power of two is a size that 6.1 can follow. */
#define JAVA_FIELD(copy, offset) ((copy)[(offset) / 8 % (sizeof(copy) / 8)] >> 8 * ((offset) & 7))

static __always_inline u64 pool_entry(const struct java_layout *jvm, u64 pool, u16 index)
{
	return user_number(pool + jvm->pool_bytes + 8 * index, 8);
}

/* Follows java->const_method to its names and its lines. False if it does not look like a method. */
__noinline int find_method_parts(struct walk *walk, const struct java_layout *jvm)
{
	const u32 HAS_LINES = 1;
	struct java_step *java;
	u64 end;

	if (!walk || !jvm)
		return false;
	java = java_step_of(walk);
	if (bpf_probe_read_user(java->method_head, sizeof(java->method_head), (void *)java->const_method))
		return false;
	java->pool = JAVA_FIELD(java->method_head, jvm->method_pool);
	java->class_name = user_number(user_number(java->pool + jvm->pool_holder, 8) + jvm->class_name, 8);
	java->name = pool_entry(jvm, java->pool, JAVA_FIELD(java->method_head, jvm->method_name));
	java->lines = java->const_method + jvm->method_bytes + (u16)JAVA_FIELD(java->method_head, jvm->method_code_bytes);
	end = java->const_method + 8ull * (u32)JAVA_FIELD(java->method_head, jvm->method_words);
	java->line_bytes = JAVA_FIELD(java->method_head, jvm->method_flags) & HAS_LINES ? end - java->lines : 0;
	if (java->line_bytes > MOST_LINE_BYTES)
		java->line_bytes = MOST_LINE_BYTES;
	return java->class_name && java->name;
}

/*
 * Once a class is unloaded, another can have all of its addresses: the next that a program generates from one template,
 * or the next release of the same class. So the identity also covers the random number that each Symbol begins with,
 * and the first lines.
 */
__noinline u64 hash_of_method(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java;
	u64 hash, bytes;

	if (!walk || !jvm)
		return 0;
	java = java_step_of(walk);
	__builtin_memset(java->line_head, 0, sizeof(java->line_head));
	bytes = java->line_bytes;
	barrier_var(bytes);
	if (bytes > sizeof(java->line_head))
		bytes = sizeof(java->line_head);
	bpf_probe_read_user(java->line_head, bytes, (void *)java->lines);
	/* A Symbol's first two bytes count its references. */
	hash = mix(java->class_name, user_number(java->class_name + 2, 6));
	hash = mix(hash + java->name, user_number(java->name + 2, 6));
	hash = mix(hash, java->lines);
#pragma unroll
	for (int i = 0; i < 8; i++)
		hash += java->line_head[i] * settings.odd[i];
	return hash;
}

static __always_inline void send_symbol(struct walk *walk, const struct java_layout *jvm, u64 identity, u32 part, u64 symbol)
{
	u64 length = user_number(symbol + jvm->symbol_length, 2);

	if (length)
		send_excerpt(walk, identity, part, symbol + jvm->symbol_body, length);
}

/* The identity of java->method, whose excerpts are sent if need be. 0 if it is not a method. */
__noinline u64 identify_method(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java;
	u64 identity, file;
	bool is_shared;

	if (!walk || !jvm)
		return 0;
	java = java_step_of(walk);
	java->const_method = user_number(java->method + jvm->const_method, 8);
	identity = mix(java->method * settings.odd[1], walk->lookup.space);
	/* The classes of the shared archive are never unloaded, and their pages need not be resident. */
	is_shared = java->method - jvm->shared_start < jvm->shared_bytes;
	if (!is_shared) {
		if (!find_method_parts(walk, jvm))
			return 0;
		identity = mix(identity, hash_of_method(walk, jvm));
	}
	identity |= 1;
	if (!needs_excerpts(walk, identity) || (is_shared && !find_method_parts(walk, jvm)))
		return identity;
	send_symbol(walk, jvm, identity, JAVA_CLASS, java->class_name);
	send_symbol(walk, jvm, identity, JAVA_NAME, java->name);
	/* A class may have been compiled without the name of its file. */
	file = user_number(java->pool + jvm->pool_file, 2);
	if (file)
		send_symbol(walk, jvm, identity, JAVA_FILE, pool_entry(jvm, java->pool, file));
	else
		send_excerpt(walk, identity, JAVA_FILE, java->pool, 0);
	send_excerpt(walk, identity, JAVA_LINES, java->lines, java->line_bytes);
	send_excerpt(walk, identity, JAVA_HEAD, java->const_method, jvm->method_bytes);
	excerpts_sent(walk, identity);
	return identity;
}
