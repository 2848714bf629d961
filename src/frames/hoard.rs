//! How the frames reach the layers above them that keep memory for later.

use core::iter;
use core::ptr::NonNull;

use super::Frames;
use super::table::Link;
use crate::CpuId;
use crate::platform::Platform;

/// What a hoard is asked to give back.
#[derive(Clone, Copy)]
pub(crate) enum Errand {
    /// All that is not in use.
    Drain,
    /// What it keeps for one CPU.
    DrainCpu(CpuId),
    /// Some of what went unused since the last tick.
    Tick,
}

/// The type of the value that a hoard is the first field of.
#[derive(Clone, Copy)]
pub(crate) enum HoardKind {
    Heap,
    Cache,
    Shrinker,
}

type Visit<P> = unsafe fn(NonNull<Hoard<P>>, &Frames<P>, Errand);

/// A link in the list of a `Frames`' heaps and caches.
pub(crate) struct Hoard<P: Platform> {
    next: Link<Self>,
    kind: HoardKind,
    visit: Visit<P>,
}

impl<P: Platform> Hoard<P> {
    /// `visit` is called with no lock held, in any context, with the pointer that was enlisted.
    pub(crate) const fn new(kind: HoardKind, visit: Visit<P>) -> Self {
        Self { next: Link::none(), kind, visit }
    }

    pub(crate) fn kind(&self) -> HoardKind {
        self.kind
    }
}

impl<P: Platform> Frames<P> {
    /// Adds a hoard to the list, unless it is there.
    ///
    /// # Safety
    ///
    /// It is on no other list, lasts as long as `self`, and its `visit` accepts this pointer.
    pub(crate) unsafe fn enlist(&self, hoard: NonNull<Hoard<P>>) {
        self.control.with::<P, _>(|_| {
            if self.hoards().all(|other| other != hoard) {
                // SAFETY: the caller's promise; the lock excludes other writers.
                unsafe {
                    hoard.as_ref().next.set(self.hoards.raw());
                    self.hoards.set(hoard.as_ptr());
                }
            }
        });
    }

    /// # Safety
    ///
    /// Nothing walks the list meanwhile.
    pub(super) unsafe fn delist(&self, hoard: NonNull<Hoard<P>>) {
        // SAFETY: the caller's promise; the lock excludes other writers.
        self.control.with::<P, _>(|_| unsafe {
            let mut links =
                iter::once(&self.hoards).chain(self.hoards().map(|it| &it.as_ref().next));
            if let Some(link) = links.find(|link| link.raw() == hoard.as_ptr()) {
                link.set(hoard.as_ref().next.raw());
            }
        });
    }

    /// The newest first.
    pub(crate) fn hoards(&self) -> impl Iterator<Item = NonNull<Hoard<P>>> {
        // SAFETY: promised to `enlist`.
        let next = |hoard: &NonNull<Hoard<P>>| NonNull::new(unsafe { hoard.as_ref() }.next.raw());
        iter::successors(NonNull::new(self.hoards.raw()), next)
    }

    pub(super) fn send(&self, errand: Errand) {
        for hoard in self.hoards() {
            // SAFETY: promised to `enlist`.
            unsafe { (hoard.as_ref().visit)(hoard, self, errand) };
        }
    }
}
