//! How a run of frames is asked for.

use core::fmt;

use super::alloc::{Allocator, Context, Search};
use super::meta::{BLOCK, Holder, Label, Lifetime, Owned, Owner, Purpose};
use super::pressure::compact_for;
use super::zone::Constraints;
use super::{AllocError, Dma, Frames, Move, Run};
use crate::base::hint::cold_path;
use crate::platform::{Cpus, Native, Platform};
use crate::{Bytes, Capabilities, FrameCount, NodeId, PhysAddr};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug)]
    struct Flags: u8 {
        const MAPPED = 1;
        const ZEROED = 1 << 1;
        const ONLY_THAT_NODE = 1 << 2;
        const CRITICAL = 1 << 3;
        const NO_WAIT = 1 << 4;
        const AT_HAND = 1 << 5;
        const ANYWHERE = 1 << 6;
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
/// number of 512-frame blocks, holding a lock for one at a time. So does a ceiling inside a zone. A request
/// for what is [at hand](Self::at_hand) never searches.
///
/// Before a request fails, every cache is drained. Then [reclaimers](Frames::add_nonblocking_reclaimer) run; and if the platform
/// says that the caller may wait, so do those that may block, and purged memory is restored.
#[must_use = "a request does nothing until it is served"]
pub struct Request<'a, 'c, P: Platform = Native> {
    frames: &'a Frames<P>,
    count: FrameCount,
    align: Bytes,
    boundary: Option<Bytes>,
    below: Option<PhysAddr>,
    node: Option<NodeId>,
    lifetime: Lifetime,
    capabilities: Capabilities,
    flags: Flags,
    purpose: Option<Purpose>,
    compaction: Option<Compaction<'c, P>>,
}

/// The kernel's callback, and the compactor. That is a pointer, so that it is linked only if it is asked for.
type Compaction<'c, P> = (
    &'c dyn Fn(PhysAddr, PhysAddr) -> Move,
    fn(&Allocator<P>, &Context, &mut dyn FnMut(PhysAddr, PhysAddr) -> Move) -> Option<Owned>,
);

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
    #[inline]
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
            purpose: None,
            compaction: None,
        }
    }

    /// Begins a request for one page of `size`, such as `2 * MIB`: a run that long and that aligned.
    #[inline]
    pub fn request_page(&self, size: Bytes) -> Request<'_, 'static, P> {
        self.request(size.get() >> Self::SHIFT.bits()).align(size)
    }
}

impl<'a, 'c, P: Platform> Request<'a, 'c, P> {
    /// The physical address is a multiple of this power of two.
    #[inline]
    pub fn align(self, align: impl Into<Bytes>) -> Self {
        Self { align: align.into(), ..self }
    }

    /// The run ends at or below this address.
    #[inline]
    pub fn below(self, ceiling: impl Into<PhysAddr>) -> Self {
        Self { below: Some(ceiling.into()), ..self }
    }

    /// The run crosses no multiple of this power of two.
    #[inline]
    pub fn boundary(self, boundary: impl Into<Bytes>) -> Self {
        Self { boundary: Some(boundary.into()), ..self }
    }

    /// The run lies in the direct map, even if it is movable.
    #[inline]
    pub fn mapped(self) -> Self {
        self.with(Flags::MAPPED)
    }

    /// The run may lie above the direct map, and does if there is room: the caller maps it itself.
    /// [`zeroed`](Self::zeroed) and [`mapped`](Self::mapped) overrule this, in either order.
    #[inline]
    pub fn anywhere(self) -> Self {
        self.with(Flags::ANYWHERE)
    }

    /// The run lies in the direct map, and is filled with zeroes, outside any lock.
    #[inline]
    pub fn zeroed(self) -> Self {
        self.with(Flags::MAPPED | Flags::ZEROED)
    }

    /// How long the run will stay; [`Lifetime::Unmovable`] by default.
    #[inline]
    pub fn lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime, ..self }
    }

    /// The memory has all of these.
    #[inline]
    pub fn capabilities(self, capabilities: Capabilities) -> Self {
        Self { capabilities, ..self }
    }

    /// The run lies on this node, or the request fails.
    #[inline]
    pub fn on_node(self, node: NodeId) -> Self {
        Self { node: Some(node), ..self }.with(Flags::ONLY_THAT_NODE)
    }

    /// This node is tried first, in place of the CPU's own; then the others by distance.
    #[inline]
    pub fn prefer_node(self, node: NodeId) -> Self {
        Self { node: Some(node), flags: self.flags - Flags::ONLY_THAT_NODE, ..self }
    }

    /// When all else fails, the run may come from the
    /// [emergency reserve](Frames::set_emergency_reserve).
    #[inline]
    pub fn critical(self) -> Self {
        self.with(Flags::CRITICAL)
    }

    /// No reclaimer runs and no purged memory is restored, even where the caller could wait.
    #[inline]
    pub fn no_wait(self) -> Self {
        self.with(Flags::NO_WAIT)
    }

    /// The request is served only if that takes no search: for a huge page that the caller can do without.
    ///
    /// It then takes bounded time however large and fragmented memory is. It looks at a few places in each
    /// zone, drains no cache, uses no reserve and calls no hook. So it can fail, with
    /// [`AllocError::NotAtHand`], where an ordinary request would succeed.
    #[inline]
    pub fn at_hand(self) -> Self {
        self.with(Flags::AT_HAND | Flags::NO_WAIT)
    }

    /// What the run is for, so that [`Frames::purposes`] can count it. Allocating and freeing take no longer.
    #[inline]
    pub fn purpose(self, purpose: Purpose) -> Self {
        self.frames.note_purpose();
        Self { purpose: Some(purpose), ..self }
    }

    /// Before it fails, the request picks a range that suits it and holds only free and movable frames, and
    /// moves those out with this callback, which is as for [`Frames::compact`]. That takes time in the length
    /// of the run, and in how far it is to such a range.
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
    #[inline]
    pub unsafe fn compacting(self, mover: &'c dyn Fn(PhysAddr, PhysAddr) -> Move) -> Self {
        Self { compaction: Some((mover, compact_for)), ..self }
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

    /// Fills `addresses` with as many runs, as [`alloc_raw`](Self::alloc_raw) would. Single frames are
    /// taken up to 512 for each lock.
    ///
    /// # Errors
    ///
    /// If any of them cannot be had. Then none is kept, and `addresses` means nothing.
    pub fn alloc_batch(self, addresses: &mut [PhysAddr]) -> Result<(), AllocError> {
        let (allocator, mut done) = (&self.frames.allocator, 0);
        while done < addresses.len() {
            addresses[done] = self.serve(true).inspect_err(|_| {
                for &address in &addresses[..done] {
                    // SAFETY: it was allocated just now, and nobody has seen it.
                    let _ = unsafe { self.frames.free(address, self.count) };
                }
            })?;
            done += 1;
            if self.count.get() == 1 && self.suits_any_place() {
                done += allocator.alloc_frames(
                    self.lifetime,
                    self.holder(true),
                    &mut addresses[done..],
                );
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
        self.capabilities(self.capabilities | Capabilities::DMA).zeroed().alloc().map(Dma)
    }

    #[inline]
    fn with(self, flags: Flags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    /// Whether every place in memory suits it, mapped or not. The optimiser can usually tell from the calls
    /// that built the request.
    #[inline]
    fn is_unconstrained(&self) -> bool {
        let align = self.align.get();
        align.wrapping_sub(1) < P::FRAME_SIZE as u64
            && align & (align - 1) == 0
            && (self.boundary, self.below) == (None, None)
            && self.capabilities.is_empty()
            && !self.flags.contains(Flags::ONLY_THAT_NODE)
    }

    /// Whether any frame in this CPU's cache will do, as it is.
    #[inline(always)]
    fn suits_any_place(&self) -> bool {
        self.is_unconstrained()
            && self.node.is_none()
            && !self.flags.contains(Flags::MAPPED)
            && (self.lifetime == Lifetime::Movable || !self.flags.contains(Flags::ANYWHERE))
            && !self.frames.is_stressed()
    }

    /// What to record. Only a frame that is held as a plain address, and that may lie anywhere, can move.
    #[inline]
    pub(super) fn holder(&self, raw: bool) -> Holder {
        let may_move = raw
            && self.lifetime == Lifetime::Movable
            && self.count.get() == 1
            && self.is_unconstrained();
        Holder::of(if may_move { Owner::Movable } else { Owner::Fixed }).with_purpose(self.purpose)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn serve(&self, raw: bool) -> Result<PhysAddr, AllocError> {
        let holder = self.holder(raw);
        #[cfg(feature = "debug")]
        if crate::base::poison::IN_FRAMES {
            let start = self.serve_any(holder)?;
            self.frames.allocator.note_holder(start, self.count.to_usize());
            return Ok(start);
        }
        if self.count.get() == 1 && self.suits_any_place() {
            match self.frames.allocator.alloc_frame(self.lifetime, holder) {
                Some(start) => return Ok(start),
                None => cold_path(),
            }
        }
        let is_simple = (self.boundary, self.below, self.node) == (None, None, None)
            && self.capabilities.is_empty()
            && self.flags.is_empty()
            && self.compaction.is_none();
        if !(is_simple && P::CPU_CACHES) {
            return self.serve_any(holder);
        }
        let (frames, count, align) = (self.frames, self.count.to_usize(), self.align.to_usize());
        let is_short =
            (2..BLOCK).contains(&count) && self.lifetime == Lifetime::Unmovable && align < 1 << 21;
        let label = Label::of_run(Holder::of(Owner::Fixed).with_purpose(self.purpose));
        let short = is_short.then(|| Self::serve_short(frames, count, align, label)).flatten();
        short.map_or_else(
            || Self::serve_simple(frames, self.count, self.align, self.lifetime, holder),
            Ok,
        )
    }

    /// For a request with only a length, an alignment and a lifetime. It takes them in registers, so that the
    /// fast path before it need not build a request in memory.
    #[inline(never)]
    fn serve_simple(
        frames: &Frames<P>,
        count: FrameCount,
        align: Bytes,
        lifetime: Lifetime,
        holder: Holder,
    ) -> Result<PhysAddr, AllocError> {
        let is_block =
            count.to_usize() == BLOCK && align.to_usize() == BLOCK << Frames::<P>::SHIFT.bits();
        match (is_block && !frames.is_stressed())
            .then(|| frames.allocator.alloc_block(lifetime, holder))
            .flatten()
        {
            Some(run) => Ok(frames.hand_out_as_it_is(run)),
            None => frames.request(count).align(align).lifetime(lifetime).serve_any(holder),
        }
    }

    /// The fast path of a short, unmovable run.
    #[inline(never)]
    fn serve_short(
        frames: &Frames<P>,
        count: usize,
        align: usize,
        label: Label,
    ) -> Option<PhysAddr> {
        (align.is_power_of_two() && !frames.is_stressed()).then_some(())?;
        let align = (align / P::FRAME_SIZE).max(1);
        Some(frames.hand_out_as_it_is(frames.allocator.alloc_run(count, align, label)?))
    }

    #[inline(never)]
    fn serve_any(&self, holder: Holder) -> Result<PhysAddr, AllocError> {
        let (frames, context) = (self.frames, &self.context(holder).ok_or(AllocError::BadRequest)?);
        if frames.stress_refuses(!self.flags.contains(Flags::NO_WAIT)) {
            return Err(frames.shortage(context.wanted.frames));
        }
        let search =
            if self.flags.contains(Flags::AT_HAND) { Search::Quick } else { Search::Zones };
        let found = match frames.allocator.alloc(context, search) {
            Some(found) => found,
            None => self.serve_slowly(context)?,
        };
        // SAFETY: if it is to be zeroed, it is below the mapped ceiling.
        let run = unsafe { frames.hand_out(found, self.flags.contains(Flags::ZEROED)) };
        Ok(Frames::<P>::SHIFT.address(run.start))
    }

    #[cold]
    #[inline(never)]
    fn serve_slowly(&self, context: &Context) -> Result<Owned, AllocError> {
        let Self { frames, flags, compaction, .. } = *self;
        if flags.contains(Flags::AT_HAND) && frames.zones_ref().is_started() {
            return Err(AllocError::NotAtHand);
        }
        let compact = || {
            compaction
                .and_then(|(mut mover, compact)| compact(&frames.allocator, context, &mut mover))
        };
        let (wait, critical) = (!flags.contains(Flags::NO_WAIT), flags.contains(Flags::CRITICAL));
        frames.alloc_slowly(context, wait, critical, &compact)
    }

    /// Checks the request and puts it in frames. `None` if it is absurd.
    #[inline]
    fn context(&self, holder: Holder) -> Option<Context> {
        let (shift, count) = (Frames::<P>::SHIFT, self.count.to_usize());
        let in_frames = |bytes: Bytes| {
            let valid = bytes.get().wrapping_sub(1) < LARGEST_ALIGNMENT
                && bytes.get() & (bytes.get() - 1) == 0;
            valid.then_some(shift.floor(bytes.into()).0)
        };
        let mut wanted =
            Constraints { align: in_frames(self.align)?.max(1), ..Constraints::anywhere(count) };
        if let Some(boundary) = self.boundary {
            wanted.boundary = in_frames(boundary).filter(|&frames| frames >= count)?;
        }
        if let Some(below) = self.below {
            wanted.ceiling = shift.floor(below);
        }
        if self.flags.contains(Flags::MAPPED) {
            wanted.ceiling = wanted.ceiling.min(self.frames.zones_ref().ceiling());
        } else if !self.flags.contains(Flags::ANYWHERE) {
            wanted.ceiling =
                wanted.ceiling.min(self.frames.zones_ref().default_ceiling(self.lifetime));
        }
        (count.wrapping_sub(1) < shift.floor(PhysAddr::new(u64::MAX)).0).then(|| Context {
            lifetime: self.lifetime,
            capabilities: self.capabilities,
            only_that_node: self.flags.contains(Flags::ONLY_THAT_NODE),
            ..Context::new(wanted, holder, self.node.unwrap_or_else(P::Cpus::node))
        })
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
