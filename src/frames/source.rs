//! The page source: frames for slabs and heaps, by virtual address.
#![allow(dead_code, missing_docs)]
use core::marker::PhantomData;
use core::ptr::NonNull;

use super::{Effort, Errand, Frames, Hoard, HoardKind, Tag};
use crate::platform::Platform;
use crate::{Misuse, MisuseKind, NodeId};

pub(crate) type ShrinkRequest = Errand;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ShrinkerKind {
    Heap,
    Cache,
    Other,
}

#[repr(C)]
pub(crate) struct Shrinker<P: Platform> {
    hoard: Hoard<P>,
    kind: ShrinkerKind,
    shrink: unsafe fn(NonNull<Shrinker<P>>, PageSource<'_, P>, ShrinkRequest),
}

impl<P: Platform> Shrinker<P> {
    pub(crate) const fn new(
        kind: ShrinkerKind,
        shrink: unsafe fn(NonNull<Self>, PageSource<'_, P>, ShrinkRequest),
    ) -> Self {
        Self { hoard: Hoard::new(HoardKind::Shrinker, Self::visit), kind, shrink }
    }

    unsafe fn visit(hoard: NonNull<Hoard<P>>, frames: &Frames<P>, errand: Errand) {
        // SAFETY: the hoard is the first field of a registered shrinker.
        unsafe { (hoard.cast::<Self>().as_ref().shrink)(hoard.cast(), frames.pages(), errand) }
    }
}

pub(crate) struct PageSource<'a, P: Platform>(&'a Frames<P>, PhantomData<P>);

impl<P: Platform> Clone for PageSource<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for PageSource<'_, P> {}

impl<P: Platform> Frames<P> {
    #[inline(always)]
    pub(crate) fn pages(&self) -> PageSource<'_, P> {
        PageSource(self, PhantomData)
    }
}

impl<'a, P: Platform> PageSource<'a, P> {
    pub(crate) fn is_started(self) -> bool {
        self.0.is_started()
    }
    pub(crate) fn cpu_slots(self) -> usize {
        self.0.cpu_slots()
    }
    pub(crate) fn cpu_locks(self) -> &'a [crate::sync::CpuSlot<(), P>] {
        use crate::sync::{CpuSlot, Lock, Padded};
        static LOCKS: [CpuSlot<(), crate::platform::Hosted>; 64] =
            [const { Padded(Lock::new(())) }; 64];
        if !P::CPU_CACHES || !self.is_started() {
            return &[];
        }
        // SAFETY: a lock has the same layout on every platform.
        unsafe { core::slice::from_raw_parts(LOCKS.as_ptr().cast(), self.cpu_slots().min(64)) }
    }
    #[inline]
    pub(crate) fn is_short(self) -> bool {
        self.0.alerts().contains(super::control::Alerts::STARVING)
    }
    pub(crate) fn total(self) -> u64 {
        self.0.total()
    }
    pub(crate) fn nodes(self) -> impl Iterator<Item = NodeId> {
        self.0.nodes()
    }
    pub(crate) fn node_of(self, address: usize) -> NodeId {
        self.0.node_of(address)
    }
    #[inline(always)]
    pub(crate) fn pointer(self, address: usize) -> *mut u8 {
        self.0.pointer(address)
    }
    pub(crate) fn report(self, misuse: Misuse) {
        self.0.report(misuse);
    }
    #[inline(always)]
    pub(crate) fn stress_refuses(self) -> bool {
        #[cfg(feature = "stress")]
        return self.0.stress_refuses();
        #[cfg(not(feature = "stress"))]
        false
    }
    #[inline(always)]
    pub(crate) fn tag_at(self, address: usize) -> Option<Tag> {
        self.0.tag_at(address)
    }
    pub(crate) fn alloc_tagged(
        self,
        frames: usize,
        align: usize,
        node: Option<NodeId>,
        effort: Effort,
        tag: &dyn Fn(usize) -> Tag,
    ) -> Option<NonNull<u8>> {
        self.0.take_tagged(frames, align, node, effort, tag)
    }
    pub(crate) unsafe fn retag(self, pointer: NonNull<u8>, tag: Tag) {
        // SAFETY: the caller's promise.
        unsafe { self.0.retag(pointer, tag) }
    }
    pub(crate) unsafe fn free_tagged(self, start: NonNull<u8>, frames: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.give_tagged(start, frames) }
    }
    #[inline]
    pub(crate) fn alloc_run(
        self,
        frames: usize,
        align: usize,
        zeroed: bool,
        effort: Effort,
    ) -> Option<NonNull<u8>> {
        self.0.take_plain(frames, align, zeroed, effort)
    }
    #[inline]
    pub(crate) fn run_len(self, address: usize) -> Result<usize, MisuseKind> {
        self.0.plain_len(address)
    }
    #[inline]
    pub(crate) unsafe fn free_run(self, address: usize, frames: usize) -> Result<(), MisuseKind> {
        // SAFETY: the caller's promise.
        unsafe { self.0.give_plain(address, frames) }
    }
    pub(crate) unsafe fn resize_run(self, address: usize, old: usize, new: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.0.resize_plain(address, old, new) }
    }
    pub(crate) fn slow_path(
        self,
        frames: usize,
        may_reclaim: bool,
        attempt: &mut dyn FnMut() -> bool,
    ) -> bool {
        self.0.slow_path_for(frames as u64, may_reclaim, attempt)
    }
    pub(crate) unsafe fn register(self, shrinker: NonNull<Shrinker<P>>) {
        // SAFETY: the caller's promise.
        unsafe { self.0.enlist(shrinker.cast()) }
    }
    pub(crate) unsafe fn unregister(self, shrinker: NonNull<Shrinker<P>>) {
        // SAFETY: the caller's promise.
        unsafe { self.0.delist(shrinker.cast()) }
    }
    pub(crate) fn shrinkers(
        self,
        kind: ShrinkerKind,
    ) -> impl Iterator<Item = NonNull<Shrinker<P>>> {
        // SAFETY: a hoard of that kind is the first field of a registered shrinker.
        self.0
            .hoards()
            .filter(move |it| unsafe {
                matches!(it.as_ref().kind(), HoardKind::Shrinker)
                    && it.cast::<Shrinker<P>>().as_ref().kind == kind
            })
            .map(NonNull::cast)
    }
}
