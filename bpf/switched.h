/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The way back to a stack that a function has left. This is a part of each architecture's step.h. */
#pragma once

/* For RULE_SWITCHED, given where the function has put the two words. */
__noinline u64 left_stack_pointer(struct walk *walk, u64 bounds_slot, u64 depth_slot)
{
	u64 bounds, depth;

	if (!walk)
		return 0;
	depth = word_at(walk, depth_slot);
	bounds = word_at(walk, bounds_slot);
	return bounds ? word_at(walk, bounds + 8) - depth : depth;
}
