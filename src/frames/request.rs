//! How a run of frames is asked for.

use core::fmt;

use super::descriptor::{Client, Lifetime, State};
use super::pressure::Means;
use super::search::{Found, Want};
use super::shape::Shape;
use super::stack::Entry;
use super::{AllocError, Dma, Frames, Move, Run};
use crate::extent::{Extent, Frame};
use crate::hint::cold_path;
use crate::platform::{Cpus, Platform};
use crate::{Bytes, Capabilities, FrameCount, NodeId, PhysAddr};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug)]
    struct Flags: u8 {
        const MAPPED = 1;
        const ZEROED = 1 << 1;
        const ONLY_THAT_NODE = 1 << 2;
        const CRITICAL = 1 << 3;
        const NO_WAIT = 1 << 4;
    }
}

const LARGEST_ALIGNMENT: u64 = 1 << 52;

/// A request for one run of contiguous frames, made by [`Frames::request`]. It can be kept, and
/// served many times, but not sent to another CPU: it may hold a callback.
///
/// # Time and context
///
/// An interrupt handler may serve a request. A single frame with no constraint takes bounded time.
/// So does a run up to 512 frames, or of whole huge pages (plus a byte written for each 512 frames),
/// as long as the preferred zone has an obvious place for it. Otherwise the search takes time in the
/// number of 512-frame blocks, holding a lock for one at a time. So does a ceiling inside a zone.
///
/// Before a request fails, every cache is drained. If the platform says that the caller may wait,
/// purged memory is restored and [reclaimers](Frames::add_reclaimer) run.
#[must_use = "a request does nothing until it is served"]
pub struct Request<'a, 'c, P: Platform> {
    frames: &'a Frames<P>,
    count: FrameCount,
    align: Bytes,
    boundary: Option<Bytes>,
    below: Option<PhysAddr>,
    node: Option<NodeId>,
    lifetime: Lifetime,
    capabilities: Capabilities,
    flags: Flags,
    mover: Option<&'c dyn Fn(PhysAddr, PhysAddr) -> Move>,
}

impl<P: Platform> Frames<P> {
    /// Allocates one unmovable frame, in bounded time unless memory has run out. An interrupt handler
    /// may call it.
    ///
    /// # Errors
    ///
    /// If there is no free frame, even in the caches.
    #[inline(always)]
    pub fn alloc(&self) -> Result<Run<'_, P>, AllocError> {
        self.request(1).alloc()
    }

    /// Begins a request for exactly that many contiguous frames.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn request(&self, frames: impl Into<FrameCount>) -> Request<'_, 'static, P> {
        Request {
            frames: self,
            count: frames.into(),
            align: Bytes::new(1),
            boundary: None,
            below: None,
            node: None,
            lifetime: Lifetime::Unmovable,
            capabilities: Capabilities::empty(),
            flags: Flags::empty(),
            mover: None,
        }
    }

    /// Begins a request for one page of `size`, such as `2 * MIB`: a run that long and that aligned.
    #[inline(always)]
    pub fn request_page(&self, size: Bytes) -> Request<'_, 'static, P> {
        self.request(size.get() >> Self::GRAIN.shift()).align(size)
    }
}

impl<'a, P: Platform> Request<'a, '_, P> {
    /// The physical address is a multiple of this power of two.
    #[inline(always)]
    pub fn align(self, align: impl Into<Bytes>) -> Self {
        Self { align: align.into(), ..self }
    }

    /// The run ends at or below this address.
    #[inline(always)]
    pub fn below(self, ceiling: impl Into<PhysAddr>) -> Self {
        Self { below: Some(ceiling.into()), ..self }
    }

    /// The run crosses no multiple of this power of two.
    #[inline(always)]
    pub fn boundary(self, boundary: impl Into<Bytes>) -> Self {
        Self { boundary: Some(boundary.into()), ..self }
    }

    /// The run lies in the direct map.
    #[inline(always)]
    pub fn mapped(self) -> Self {
        self.with(Flags::MAPPED)
    }

    /// The run lies in the direct map, and is filled with zeroes, outside any lock.
    #[inline(always)]
    pub fn zeroed(self) -> Self {
        self.with(Flags::MAPPED | Flags::ZEROED)
    }

    /// How long the run will stay; [`Lifetime::Unmovable`] by default.
    #[inline(always)]
    pub fn lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime, ..self }
    }

    /// The memory has all of these.
    #[inline(always)]
    pub fn capabilities(self, capabilities: Capabilities) -> Self {
        Self { capabilities, ..self }
    }

    /// The run lies on this node, or the request fails.
    #[inline(always)]
    pub fn on_node(self, node: NodeId) -> Self {
        Self { node: Some(node), ..self }.with(Flags::ONLY_THAT_NODE)
    }

    /// This node is tried first, in place of the CPU's own; then the others by distance.
    #[inline(always)]
    pub fn prefer_node(self, node: NodeId) -> Self {
        Self { node: Some(node), flags: self.flags - Flags::ONLY_THAT_NODE, ..self }
    }

    /// When all else fails, the run may come from the
    /// [emergency reserve](Frames::set_emergency_reserve).
    #[inline(always)]
    pub fn critical(self) -> Self {
        self.with(Flags::CRITICAL)
    }

    /// No reclaimer runs and no purged memory is restored, even where the caller could wait.
    #[inline(always)]
    pub fn no_wait(self) -> Self {
        self.with(Flags::NO_WAIT)
    }

    /// The request is served only if that takes no search.
    #[inline(always)]
    pub fn at_hand(self) -> Self {
        self.no_wait()
    }

    /// Before it fails, the request compacts memory with this callback, as [`Frames::compact`] does.
    /// The caller must hold no lock that the callback takes.
    ///
    /// # Safety
    ///
    /// As for [`Frames::compact`].
    ///
    /// ```compile_fail,E0133
    /// # use framewright::{Frames, Move, platform::Hosted};
    /// let _ = Frames::<Hosted>::new().request(512).compacting(&|_, _| Move::Moved).alloc();
    /// ```
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn compacting<'c>(
        self,
        mover: &'c dyn Fn(PhysAddr, PhysAddr) -> Move,
    ) -> Request<'a, 'c, P> {
        let Self {
            frames, count, align, boundary, below, node, lifetime, capabilities, flags, ..
        } = self;
        let mover = Some(mover);
        Request {
            frames,
            count,
            align,
            boundary,
            below,
            node,
            lifetime,
            capabilities,
            flags,
            mover,
        }
    }

    /// Allocates the run, with an owner that frees it on drop. An owner's frames never move.
    ///
    /// # Errors
    ///
    /// If the request is absurd, or no range satisfies it.
    #[inline(always)]
    pub fn alloc(self) -> Result<Run<'a, P>, AllocError> {
        Ok(Run::new(self.frames, self.serve(false)?, self.count))
    }

    /// Allocates the run as a plain address, for [`Frames::free`].
    ///
    /// A single [`Movable`](Lifetime::Movable) frame with no constraint on its place, other than being
    /// mapped, is from now on offered to the callback of [`Frames::compact`].
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc).
    #[inline(always)]
    pub fn alloc_raw(self) -> Result<PhysAddr, AllocError> {
        self.serve(true)
    }

    /// Fills `addresses` with as many runs, as [`alloc_raw`](Self::alloc_raw) would. Single frames come
    /// a cacheful to a lock.
    ///
    /// # Errors
    ///
    /// If any of them cannot be had. Then none is kept, and `addresses` means nothing.
    pub fn alloc_batch(self, addresses: &mut [PhysAddr]) -> Result<(), AllocError> {
        let (state, mut done) = (self.state(true), 0);
        while done < addresses.len() {
            addresses[done] = self.serve(true).inspect_err(|_| {
                for &address in &addresses[..done] {
                    let _ = self.frames.release(address, self.count.get(), Client::User);
                }
            })?;
            done += 1;
            if self.count.get() == 1 && self.is_plain() {
                done += self.frames.pop_many(self.lifetime, state, &mut addresses[done..]);
            }
        }
        Ok(())
    }

    /// Allocates the run for a device: zeroed, mapped and with [`Capabilities::DMA`].
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc).
    pub fn alloc_dma(self) -> Result<Dma<'a, P>, AllocError> {
        self.capabilities(self.capabilities | Capabilities::DMA).zeroed().alloc().map(Dma::new)
    }

    #[inline(always)]
    fn with(self, flags: Flags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    /// Only a ceiling or a preferred node could rule out any place.
    #[inline(always)]
    fn is_easy(&self) -> bool {
        let align = self.align.get();
        align.wrapping_sub(1) < P::FRAME_SIZE as u64
            && align & (align - 1) == 0
            && self.boundary.is_none()
            && self.capabilities.is_empty()
            && !self.flags.contains(Flags::ONLY_THAT_NODE)
    }

    #[inline(always)]
    fn is_any_single(&self) -> bool {
        self.count.get() == 1 && self.is_easy()
    }

    /// Nothing but a length and a lifetime.
    #[inline(always)]
    fn is_plain(&self) -> bool {
        let anywhere = self.below.is_none() && self.node.is_none();
        self.is_easy()
            && anywhere
            && !self.flags.contains(Flags::MAPPED)
            && !self.frames.is_stressed()
    }

    #[inline(always)]
    fn state(&self, raw: bool) -> State {
        let free_to_move = self.is_any_single() && self.below.is_none();
        match self.lifetime {
            _ if self.count.get() != 1 => State::RUN,
            Lifetime::Movable if raw && free_to_move => State::MOVABLE,
            lifetime => State::pinned(lifetime),
        }
    }

    /// Nothing but a length, an alignment and a lifetime. The optimiser can tell from the calls made.
    #[inline(always)]
    fn is_bare(&self) -> bool {
        (self.boundary, self.below, self.node) == (None, None, None)
            && self.capabilities.is_empty()
            && self.flags.is_empty()
            && self.mover.is_none()
    }

    #[inline(always)]
    fn serve(&self, raw: bool) -> Result<PhysAddr, AllocError> {
        if self.count.get() == 1 && self.is_plain() {
            match self.frames.pop(self.lifetime, self.state(raw), |_| true) {
                Some(entry) => return Ok(entry.address()),
                None => cold_path(),
            }
        }
        if self.is_bare() {
            self.frames.serve_bare(self.count, self.align, self.lifetime, raw)
        } else {
            self.serve_uncached(self.state(raw))
        }
    }

    #[inline]
    fn serve_uncached(&self, state: State) -> Result<PhysAddr, AllocError> {
        let want = self.want(state).ok_or(AllocError::BadRequest)?;
        let cacheable = self.is_any_single() && want.node == P::Cpus::node();
        self.frames.serve(&want, cacheable, self.flags, self.mover)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn want(&self, state: State) -> Option<Want> {
        let (grain, count) = (Frames::<P>::GRAIN, self.count.get());
        let in_frames = |bytes: Bytes| {
            let valid = bytes.get().wrapping_sub(1) < LARGEST_ALIGNMENT
                && bytes.get() & (bytes.get() - 1) == 0;
            valid.then_some(bytes.get() >> grain.shift())
        };
        let mut shape = Shape { align: in_frames(self.align)?.max(1), ..Shape::anywhere(count) };
        if let Some(boundary) = self.boundary {
            shape.boundary = in_frames(boundary).filter(|&frames| frames >= count)?;
        }
        if let Some(below) = self.below {
            shape.ceiling = grain.floor(below);
        }
        if self.flags.contains(Flags::MAPPED) {
            shape.ceiling = shape.ceiling.min(self.frames.ceiling());
        }
        (count.wrapping_sub(1) < u64::MAX >> grain.shift()).then(|| Want {
            shape,
            lifetime: self.lifetime,
            state,
            capabilities: self.capabilities,
            node: self.node.unwrap_or_else(P::Cpus::node),
            only_that_node: self.flags.contains(Flags::ONLY_THAT_NODE),
            critical: false,
            spanning: false,
        })
    }
}

impl<P: Platform> Frames<P> {
    /// Takes its request in registers, so that the fast path before it saves none.
    #[inline(never)]
    fn serve_bare(
        &self,
        count: FrameCount,
        align: Bytes,
        lifetime: Lifetime,
        raw: bool,
    ) -> Result<PhysAddr, AllocError> {
        let request = self.request(count).align(align).lifetime(lifetime);
        let state = request.state(raw);
        let start = match (count.get(), lifetime) {
            _ if !request.is_plain() => None,
            (1, _) => self.refill_and_pop(lifetime, state, Frame::END).map(Entry::address),
            (frames, Lifetime::Unmovable) => self.take_short(frames),
            _ => None,
        };
        start.map_or_else(|| request.serve_uncached(state), Ok)
    }

    #[inline(never)]
    fn serve(
        &self,
        want: &Want,
        cacheable: bool,
        flags: Flags,
        mover: Option<&dyn Fn(PhysAddr, PhysAddr) -> Move>,
    ) -> Result<PhysAddr, AllocError> {
        let (wait, critical) = (!flags.contains(Flags::NO_WAIT), flags.contains(Flags::CRITICAL));
        #[cfg(feature = "stress")]
        if self.stress_refuses_if(wait) {
            return Err(self.shortage(want.shape.frames));
        }
        let found = if cacheable {
            self.take_single(want)
        } else {
            self.take_shelved(want).or_else(|| self.search(want))
        };
        let found = match found {
            Some(found) => found,
            None => self.struggle(want, Means { wait, critical, huge_reserve: true, mover })?,
        };
        if flags.contains(Flags::ZEROED) && !found.clean {
            // SAFETY: the run is below the mapped ceiling, and has not been handed out yet.
            unsafe { self.zero(Extent::at(found.start, want.shape.frames)) };
        }
        Ok(Self::GRAIN.address(found.start))
    }

    /// One frame for this CPU, with no constraint but a ceiling: from its cache if that suits.
    #[inline(never)]
    pub(super) fn take_single(&self, want: &Want) -> Option<Found> {
        let ceiling = want.shape.ceiling;
        let entry = self.pop(want.lifetime, want.state, |it| Self::GRAIN.floor(it) < ceiling);
        match entry.or_else(|| self.refill_and_pop(want.lifetime, want.state, ceiling)) {
            Some(entry) => {
                Some(Found { start: Self::GRAIN.floor(entry.address()), clean: entry.is_clean() })
            }
            None => self.search(want),
        }
    }

    /// # Safety
    ///
    /// The frames are mapped, and the caller's alone.
    pub(super) unsafe fn zero(&self, frames: Extent) {
        let start = self.in_direct_map(Self::GRAIN.address(frames.start));
        // SAFETY: the caller's promise.
        unsafe { start.write_bytes(0, frames.len() as usize * P::FRAME_SIZE) };
    }

    #[inline(always)]
    fn is_stressed(&self) -> bool {
        cfg!(feature = "stress") && self.alerts().contains(super::control::Alerts::STRESS)
    }
}

impl<P: Platform> Clone for Request<'_, '_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for Request<'_, '_, P> {}

impl<P: Platform> fmt::Debug for Request<'_, '_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("frames", &self.count)
            .field("align", &self.align)
            .field("below", &self.below)
            .field("lifetime", &self.lifetime)
            .finish_non_exhaustive()
    }
}
