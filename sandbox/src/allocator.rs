//! The allocator of a process that serves FUSE mounts.
//!
//! Starlark and the graph make many small values, for which mimalloc is much quicker than the C library. But `fuser` takes
//! zeroed buffers of 16 MiB for each mount, and touches little of them. mimalloc would clear and keep every page of those, so
//! large blocks come from the C library, which maps them afresh.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use mimalloc::MiMalloc;

/// In bytes.
const SMALLEST_LARGE_BLOCK: usize = 256 << 10;

pub struct Allocator;

impl Allocator {
    /// Keeps glibc from raising the size from which it maps a block, as it otherwise does whenever one is freed.
    pub fn tune(&self) {
        #[cfg(target_env = "gnu")]
        // SAFETY: it only sets a number, under the allocator's own lock.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        }
    }
}

fn owner_of(size: usize) -> &'static dyn GlobalAlloc {
    if size >= SMALLEST_LARGE_BLOCK { &System } else { &MiMalloc }
}

// SAFETY: a block's size alone decides its owner, and callers give the same size whenever they name a block.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that the owner needs.
        unsafe { owner_of(layout.size()).alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        unsafe { owner_of(layout.size()).alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from this owner, with this layout.
        unsafe { owner_of(layout.size()).dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        if (layout.size() >= SMALLEST_LARGE_BLOCK) == (new_size >= SMALLEST_LARGE_BLOCK) {
            // SAFETY: as in `dealloc`, and the block stays with its owner.
            return unsafe { owner_of(new_size).realloc(block, layout, new_size) };
        }
        // SAFETY: the caller promises that the new layout is valid. The blocks are apart, and both hold the bytes copied.
        unsafe {
            let new_block = self.alloc(Layout::from_size_align_unchecked(new_size, layout.align()));
            if !new_block.is_null() {
                new_block.copy_from_nonoverlapping(block, layout.size().min(new_size));
                self.dealloc(block, layout);
            }
            new_block
        }
    }
}
