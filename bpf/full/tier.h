/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The tier of kernels that have all that the programs use. bpf/basic/tier.h explains these, and has the other. */
#pragma once

#define IS_BASIC 0
#define FIELD(...) (___arrow(__VA_ARGS__))
#define COPY_FIELD(to, from) __builtin_memcpy(to, from, sizeof(to))
#define TAKES_POINTERS __noinline
#define IN_LOOP static __always_inline
#define TAKE_NUMBER(counter) __sync_fetch_and_add(&(counter), 1)
