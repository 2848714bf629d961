//! Where the heap turns for a block of more than one page, once the kernel has said
//! `fall_back_to`. Only the cold paths ask: a cached block is served and freed without a look here.
#![cfg_attr(not(target_has_atomic = "8"), allow(dead_code, reason = "only `vm` sets a fallback"))]

use core::alloc::Layout;
use core::ptr::NonNull;

use crate::MisuseKind;
use crate::heap::usable_size_for;
use crate::platform::Platform;

/// How far the heap looks for a place of its own. Neither drains a cache, reclaims or calls a hook.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Look {
    /// In bounded time.
    AtHand,
    /// In all its memory, and in all free frames.
    Everywhere,
}

/// Blocks of whole pages, mapped from scattered frames. Every size here is a whole number of pages.
pub(crate) trait Scattered: Sync {
    /// Whether pages can be mapped from the running context.
    fn can_map(&self) -> bool;

    /// Serves one request from `heap` or by mapping, whichever suits, and runs the frames' slow path
    /// for both at once. So `None` is final, and the out-of-memory hook has been called.
    fn alloc(
        &self,
        layout: Layout,
        zeroed: bool,
        heap: &dyn Fn(Look) -> Option<NonNull<[u8]>>,
    ) -> Option<NonNull<[u8]>>;

    /// The size of the block at `address`. `None` if that is not one of these addresses at all.
    fn size_of(&self, address: usize) -> Option<Result<usize, MisuseKind>>;

    /// Changes a block's pages and copies nothing. It gets other addresses only if it `may_move`.
    /// A shrink never fails. The out-of-memory hook is not called.
    ///
    /// # Safety
    ///
    /// The block is the caller's, who uses it only through the result if there is one.
    unsafe fn resize(&self, address: usize, new: Layout, may_move: bool) -> Option<NonNull<[u8]>>;

    /// # Safety
    ///
    /// The block is the caller's, who has finished with it.
    unsafe fn free(&self, address: usize);

    /// Whether `address` is one of these at all.
    #[cfg(feature = "debug")]
    fn contains(&self, address: usize) -> bool;

    /// One attempt to map a block, if that leaves a quarter of RAM free.
    #[cfg(feature = "debug")]
    fn map_spare(&self, size: usize) -> Option<NonNull<u8>>;
}

/// The fallback of one heap, which is set at most once. All its bytes are zero until then.
pub(crate) struct Fallback(#[cfg(target_has_atomic = "8")] spin::Once<&'static dyn Scattered>);

impl Fallback {
    pub(super) const fn new() -> Self {
        Self(
            #[cfg(target_has_atomic = "8")]
            spin::Once::new(),
        )
    }

    /// Returns `false` if there is another one already.
    #[cfg(target_has_atomic = "8")]
    pub(crate) fn set(&self, space: &'static dyn Scattered) -> bool {
        core::ptr::addr_eq(*self.0.call_once(|| space), space)
    }

    #[inline]
    pub(super) fn get(&self) -> Option<&'static dyn Scattered> {
        #[cfg(target_has_atomic = "8")]
        return self.0.get().copied();
        #[cfg(not(target_has_atomic = "8"))]
        None
    }

    /// The space that is to serve `layout`, and the pages to ask it for.
    #[inline]
    pub(super) fn serving<P: Platform>(
        &self,
        layout: Layout,
    ) -> Option<(&'static dyn Scattered, Layout)> {
        let space = self.get().filter(|space| layout.size() > P::FRAME_SIZE && space.can_map())?;
        Some((space, in_pages::<P>(layout)?))
    }

    /// The mapped block at `address` and its size, checked against `layout` if there is one. `None` if
    /// the address is not the space's.
    #[cold]
    pub(super) fn find<P: Platform>(
        &self,
        address: usize,
        layout: Option<Layout>,
    ) -> Option<Result<(&'static dyn Scattered, usize), MisuseKind>> {
        let space = self.get()?;
        let takes = |size, layout: Layout| {
            layout.size() <= size && in_pages::<P>(layout).is_some_and(|it| it.size() >= size)
        };
        Some(space.size_of(address)?.and_then(|size| match layout {
            Some(layout) if !takes(size, layout) => Err(MisuseKind::WrongSize),
            _ => Ok((space, size)),
        }))
    }
}

/// The whole pages that hold as much as the heap promises for `layout`.
pub(super) fn in_pages<P: Platform>(layout: Layout) -> Option<Layout> {
    let size = usable_size_for::<P>(layout).checked_next_multiple_of(P::FRAME_SIZE)?;
    Layout::from_size_align(size, layout.align()).ok()
}

/// Whether a mapped block that shrinks to `new` is better off in the heap.
pub(super) fn should_leave<P: Platform>(size: usize, new: Layout) -> bool {
    new.size() <= P::FRAME_SIZE || new.size() <= size / 2
}
