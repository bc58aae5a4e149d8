//! Allocators as they are really built.
