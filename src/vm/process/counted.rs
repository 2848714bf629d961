//! Values in typed caches: one with a count of references, and ranges that own their records.

use core::mem::ManuallyDrop;
use core::ops::{Deref, Range};
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicUsize, fence};

use crate::platform::Platform;
use crate::vm::VmError;
use crate::vm::tree::{Node, RangeTree};
use crate::{AllocError, Cache, FrameCount, Frames, Misuse, MisuseKind, Object};

/// A cache of records, which knows where to find the figures of a refusal.
pub(super) struct Store<T, P: Platform> {
    cache: Cache<T, P>,
    frames: &'static Frames<P>,
}

impl<T, P: Platform> Store<T, P> {
    pub(super) const fn new(name: &'static str, frames: &'static Frames<P>) -> Self {
        Self { cache: Cache::new(name, frames).frugal(), frames }
    }

    pub(super) fn alloc(&'static self, value: T) -> Result<Object<T, P>, VmError> {
        self.cache.alloc(value).map_err(|_| self.shortage().into())
    }

    #[cold]
    fn shortage(&self) -> AllocError {
        self.frames.pages().shortage(FrameCount::new(1))
    }

    /// # Safety
    ///
    /// As for [`Cache::object_from_raw`], of an object of this store.
    unsafe fn take_back(&'static self, pointer: NonNull<T>) -> Object<T, P> {
        // SAFETY: the object is from this cache, and has had no owner since its `into_raw`.
        unsafe { self.cache.object_from_raw(pointer) }.expect("the record is live")
    }
}

pub(super) struct WithCount<T: 'static, P: Platform> {
    value: T,
    references: AtomicUsize,
    store: &'static Store<Self, P>,
}

/// As `Arc`.
pub(super) struct Counted<T: 'static, P: Platform>(NonNull<WithCount<T, P>>);

// SAFETY: as for `Arc`. Any CPU may free to a cache of such a platform.
unsafe impl<T: Send + Sync, P: Platform + Sync> Send for Counted<T, P> {}
// SAFETY: a shared one lends only `&T`, and its count is atomic.
unsafe impl<T: Send + Sync, P: Platform + Sync> Sync for Counted<T, P> {}

impl<T, P: Platform> Counted<T, P> {
    pub(super) fn new(
        store: &'static Store<WithCount<T, P>, P>,
        value: T,
    ) -> Result<Self, VmError> {
        let object = store.alloc(WithCount { value, references: AtomicUsize::new(1), store })?;
        Ok(Self(Object::into_raw(object)))
    }

    #[inline]
    pub(super) const fn as_ptr(&self) -> NonNull<WithCount<T, P>> {
        self.0
    }

    #[inline]
    pub(super) fn into_raw(self) -> NonNull<WithCount<T, P>> {
        ManuallyDrop::new(self).0
    }

    /// # Safety
    ///
    /// The caller gives up a reference from `into_raw`.
    #[inline]
    pub(super) const unsafe fn from_raw(pointer: NonNull<WithCount<T, P>>) -> Self {
        Self(pointer)
    }

    /// As `from_raw`, but refuses and reports what is no value of `store`, or is one that no longer `has_handle`.
    ///
    /// # Safety
    ///
    /// If it is one, as for `from_raw`.
    pub(super) unsafe fn from_checked(
        store: &'static Store<WithCount<T, P>, P>,
        pointer: NonNull<u8>,
        has_handle: fn(&T) -> bool,
    ) -> Result<Self, Misuse> {
        // SAFETY: the object is given up again at once, unread.
        let object = unsafe { store.cache.object_from_raw(pointer.cast()) }?;
        let found = ManuallyDrop::new(Self(Object::into_raw(object)));
        if has_handle(&found) {
            return Ok(ManuallyDrop::into_inner(found));
        }
        let misuse = MisuseKind::Double.at(pointer.addr().get() as u64);
        store.frames.pages().note(misuse);
        Err(misuse)
    }

    #[inline]
    fn whole(&self) -> &WithCount<T, P> {
        // SAFETY: this reference keeps it, and it is only ever shared.
        unsafe { self.0.as_ref() }
    }
}

impl<T, P: Platform> Deref for Counted<T, P> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.whole().value
    }
}

impl<T, P: Platform> Clone for Counted<T, P> {
    fn clone(&self) -> Self {
        let old = self.whole().references.fetch_add(1, Relaxed);
        assert!(old < isize::MAX as usize, "references have been leaked until their count is full");
        Self(self.0)
    }
}

impl<T, P: Platform> Drop for Counted<T, P> {
    fn drop(&mut self) {
        if self.whole().references.fetch_sub(1, Release) == 1 {
            fence(Acquire);
            // SAFETY: that was the last reference, and every use of another came before its release.
            drop(unsafe { self.whole().store.take_back(self.0) });
        }
    }
}

pub(super) type Spare<V, P> = Object<Node<V>, P>;

/// A [`RangeTree`] that owns its nodes, which are all from one store.
pub(super) struct Ranges<V: 'static, P: Platform> {
    tree: RangeTree<V>,

    store: &'static Store<Node<V>, P>,
}

impl<V, P: Platform> Ranges<V, P> {
    pub(super) const fn new(bounds: Range<usize>, store: &'static Store<Node<V>, P>) -> Self {
        Self { tree: RangeTree::new(bounds), store }
    }

    /// One with no ranges, and the same bounds and store.
    pub(super) fn empty(&self) -> Self {
        Self::new(self.tree.bounds(), self.store)
    }

    pub(super) fn spare(&self, value: V) -> Result<Spare<V, P>, VmError> {
        self.store.alloc(Node::new(value))
    }

    /// `range` is not empty and lies in a gap.
    pub(super) fn insert(&mut self, spare: Spare<V, P>, range: Range<usize>) {
        // SAFETY: the object is given up, and only `remove` takes it back, out of the tree.
        let node = unsafe { Object::into_raw(spare).as_mut() };
        node.range = range;
        self.tree.insert(node);
    }

    pub(super) fn remove(&mut self, address: usize) -> Option<Spare<V, P>> {
        let node = NonNull::from(self.tree.remove(address)?);
        // SAFETY: `insert` lent it to the tree, which has let it go.
        Some(unsafe { self.store.take_back(node) })
    }

    #[inline]
    pub(super) fn get(&mut self, address: usize) -> Option<(Range<usize>, &mut V)> {
        self.tree.get(address)
    }
}

impl<V, P: Platform> Deref for Ranges<V, P> {
    type Target = RangeTree<V>;

    fn deref(&self) -> &RangeTree<V> {
        &self.tree
    }
}

impl<V, P: Platform> Drop for Ranges<V, P> {
    fn drop(&mut self) {
        while let Some(all) = self.tree.extent() {
            self.remove(all.start);
        }
    }
}
