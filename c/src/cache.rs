//! Slab caches, each in a block of the heap.

use core::alloc::Layout;
use core::ffi::{CStr, c_char, c_void};
use core::ptr::NonNull;

use framewright::RawCache;

use crate::failure::allocate;
use crate::start::started;
use crate::status::*;
use crate::{MEMORY, Machine};

/// The most bytes in a cache's name.
pub const FW_MAX_NAME: usize = 31;

/// A cache of objects of one size.
pub struct fw_cache {
    objects: RawCache<Machine>,
    name: [u8; FW_MAX_NAME],
}

/// A cache's figures. They are exact while no other CPU is using it.
#[repr(C)]
pub struct fw_cache_stats {
    /// The size of a slot, padding included.
    pub slot_bytes: u64,
    /// Live objects.
    pub objects: u64,
    /// The frames that the cache holds.
    pub frames: u64,
    /// Allocations that failed.
    pub failures: u64,
}

/// # Safety
///
/// `cache` is null, misaligned, or from `fw_cache_create` and not destroyed while the result is used.
unsafe fn objects(cache: *const fw_cache) -> Result<&'static RawCache<Machine>> {
    // SAFETY: an aligned pointer that is not null is to a cache that has not been destroyed.
    Ok(&unsafe { argument(cache) }?.objects)
}

/// Not inlined, so that the cache is not on the stack while its block is allocated.
///
/// # Safety
///
/// `cache` can be written, and stays until it is destroyed.
#[inline(never)]
unsafe fn build(cache: *mut fw_cache, name: &str, layout: Layout) {
    // SAFETY: the block can be written, and stays until it is destroyed. The copy of the name lasts as long as the cache beside it.
    unsafe {
        (&raw mut (*cache).name).write([0; FW_MAX_NAME]);
        let copy = &mut (&mut (*cache).name)[..name.len()];
        copy.copy_from_slice(name.as_bytes());
        let objects = RawCache::new(str::from_utf8_unchecked(copy), MEMORY.frames(), layout);
        (&raw mut (*cache).objects).write(objects);
    }
}

/// Creates a cache for objects of `size` bytes. `align` is a power of two, or 0 for 16. The name,
/// which is copied, is for fw_report: UTF-8, of at most FW_MAX_NAME bytes.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_cache_create(
    name: *const c_char,
    size: usize,
    align: usize,
    cache: *mut *mut fw_cache,
) -> fw_status {
    let create = || {
        require(!name.is_null())?;
        // SAFETY: the header's rule on pointers.
        let name = unsafe { CStr::from_ptr(name) }.to_str().map_err(|_| FW_BAD_ARGUMENT)?;
        require(name.len() <= FW_MAX_NAME && size != 0)?;
        let layout = Layout::from_size_align(size, if align == 0 { 16 } else { align });
        let layout = layout.map_err(|_| FW_BAD_ARGUMENT)?;
        started()?;
        let block = MEMORY.c_aligned_alloc(align_of::<fw_cache>(), size_of::<fw_cache>());
        let cache = NonNull::new(block.cast::<fw_cache>()).ok_or(FW_NO_MEMORY)?.as_ptr();
        // SAFETY: the block is new and fits.
        unsafe { build(cache, name, layout) };
        Ok(cache)
    };
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(cache, create) }
}

/// Allocates an object, which is not zeroed.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_cache_alloc(
    cache: *mut fw_cache,
    object: *mut *mut c_void,
) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe {
        allocate(object, || Ok(objects(cache)?.alloc().map_err(|_| FW_NO_MEMORY)?.as_ptr().cast()))
    }
}

/// Frees an object of this cache. As for fw_free, NULL is no error.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_cache_free(cache: *mut fw_cache, object: *mut c_void) -> fw_status {
    status(|| {
        // SAFETY: the header's rule on pointers.
        let cache = unsafe { objects(cache) }?;
        // SAFETY: the caller has finished with the object.
        NonNull::new(object.cast()).map_or(Ok(()), |object| Ok(unsafe { cache.free(object) }?))
    })
}

/// Gives a cache's figures.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_cache_get_stats(
    cache: *const fw_cache,
    stats: *mut fw_cache_stats,
) -> fw_status {
    let gather = || {
        // SAFETY: the header's rule on pointers.
        let stats = unsafe { objects(cache) }?.stats();
        Ok(fw_cache_stats {
            slot_bytes: stats.size.get(),
            objects: stats.used,
            frames: stats.frames.get(),
            failures: stats.failures,
        })
    };
    // SAFETY: the header's rule on pointers.
    unsafe { answer(stats, gather) }
}

/// Destroys a cache that no other CPU is using. FW_BUSY while it has live objects.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_cache_destroy(cache: *mut fw_cache) -> fw_status {
    // SAFETY: no other CPU uses the cache, and its block is freed once it has no object. The heap's check refuses a cache that has been destroyed before.
    status(|| unsafe {
        MEMORY.usable_size(non_null(cache)?)?;
        objects(cache)?.destroy().map_err(|_| FW_BUSY)?;
        MEMORY.c_free(cache.cast());
        Ok(())
    })
}
