//! Memory that exists apart from any process, and that several may map.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use spin::Once;

use super::areas::View;
use super::counted::Counted;
use super::record::{Record, whole_pages};
use super::{Fault, Processes};
use crate::paging::{MemoryType, Mmu, Rights};
use crate::platform::Native;
use crate::vm::VmError;
use crate::{Bytes, FrameData, Misuse, PhysAddr, PhysRange, Purpose, SharedRun};

/// Supplies the pages of [paged objects](Processes::paged), as a page cache does for files. `key` says which object.
pub trait Pager<P: Mmu = Native>: Sync {
    /// One more reference to the frame that holds the page at `offset`, all of whose bytes a process may see. That is a
    /// run of one frame: in the direct map, or above it if the processes' [own pages may be](Processes::init). It is called in the context of the fault or the copy, with no lock held, so it may sleep and allocate.
    ///
    /// If `writes`, a process is about to write to that very frame, and may go on doing so until
    /// [the kernel's is its only reference](SharedRun::is_unique).
    ///
    /// # Errors
    ///
    /// What the fault or the copy is to return, such as [`Fault::Unavailable`] past the end of a file.
    fn page(&self, key: usize, offset: Bytes, writes: bool)
    -> Result<SharedRun<'static, P>, Fault>;

    /// The object has ended: it has no handle and no area. It is called once, with no lock held, by whatever gave up the
    /// last of those.
    fn release(&self, key: usize) {
        let _ = key;
    }
}

enum Kind<P: Mmu> {
    /// The table is indexed by offsets.
    Anonymous(FrameData<'static, Once<SharedRun<'static, P>>, P>),
    Paged(&'static dyn Pager<P>, usize),
    /// Pages of these hold no reference. The object outlives them.
    Given {
        start: PhysAddr,
        memory_type: MemoryType,
        is_reachable: bool,
        _run: Option<SharedRun<'static, P>>,
    },
}

pub(super) struct Body<P: Mmu> {
    owner: &'static Processes<P>,
    size: u64,
    rights: Rights,
    kind: Kind<P>,
    /// It is set when the object exists, so that one which could not be made is not released.
    is_live: AtomicBool,
    /// Those references that are not an area's or a fault's. Only the check of a raw handle reads it.
    handles: AtomicUsize,
}

/// A handle of memory that processes can [map](super::Source): shared or privately, whole or in part. The memory stays until
/// the last handle and the last area have gone, and whatever gives up the last takes time in its pages. A clone takes constant
/// time, in any context.
#[must_use = "the object ends with its last handle and area"]
pub struct MemoryObject<P: Mmu = Native>(Viewed<P>);

pub(super) type Viewed<P> = Counted<Body<P>, P>;

/// A page of an object.
pub(super) enum Supplied<P: Mmu> {
    Counted(SharedRun<'static, P>),
    Given(PhysAddr, MemoryType),
}

/// Making an object takes constant time. Each of these fails with [`VmError::Alloc`], or [`VmError::BadSize`] for no bytes.
#[allow(clippy::missing_errors_doc, reason = "they are the same for all")]
impl<P: Mmu> Processes<P> {
    fn object(
        &'static self,
        size: Bytes,
        rights: Rights,
        kind: Kind<P>,
    ) -> Result<MemoryObject<P>, VmError> {
        let (size, rights) = (whole_pages::<P>(size)?.get(), rights.granted());
        let body =
            Body { owner: self, size, rights, kind, is_live: false.into(), handles: 1.into() };
        let object = Counted::new(&self.objects, body)?;
        object.is_live.store(true, Relaxed);
        Ok(MemoryObject(object))
    }

    /// `size` bytes of zeroes, to share between processes. A page is taken when one of them first touches it.
    pub fn anonymous(&'static self, size: impl Into<Bytes>) -> Result<MemoryObject<P>, VmError> {
        self.object(size.into(), Rights::all(), Kind::Anonymous(FrameData::new(self.frames())))
    }

    /// `size` bytes whose pages `pager` supplies, and which may be mapped with `rights` at most. A private area may be
    /// writable in any case. If this fails, the pager is not told.
    pub fn paged(
        &'static self,
        pager: &'static dyn Pager<P>,
        key: usize,
        size: impl Into<Bytes>,
        rights: Rights,
    ) -> Result<MemoryObject<P>, VmError> {
        self.object(size.into(), rights, Kind::Paged(pager, key))
    }

    /// The frames of `run`, as they are: a process sees every byte of them. `rights` is as for [`paged`](Self::paged).
    pub fn frames_object(
        &'static self,
        run: SharedRun<'static, P>,
        rights: Rights,
    ) -> Result<MemoryObject<P>, VmError> {
        let (range, memory_type) = (run.range(), MemoryType::WriteBack);
        run.is_from(self.frames()).then_some(()).ok_or(VmError::BadRange)?;
        let is_reachable = run.as_ptr().is_some() || self.setup().is_ok_and(|it| it.has_windows());
        let kind = Kind::Given { start: range.start(), memory_type, is_reachable, _run: Some(run) };
        self.object(range.size(), rights, kind)
    }

    /// Whole pages that the kernel holds in any other way, such as a device's registers, a framebuffer, or a program in the
    /// boot image. Huge pages are used where they fit. Only write-back memory where a process's own pages may lie can be mapped privately,
    /// or copied to and from. To find that out it reads the direct map's entries, so it is not for an interrupt handler.
    ///
    /// It also fails with [`VmError::BadRange`], and with [`VmError::IsRam`] for RAM as a device or a framebuffer.
    ///
    /// # Safety
    ///
    /// The memory stays until the object has ended, and processes may use it with `rights`. Every other mapping of it has
    /// `memory_type`, as that of [`map_framebuffer`](crate::vm::KernelSpace::map_framebuffer) or
    /// [`uncached`](crate::vm::KernelSpace::uncached) does.
    pub unsafe fn physical(
        &'static self,
        memory: PhysRange,
        memory_type: MemoryType,
        rights: Rights,
    ) -> Result<MemoryObject<P>, VmError> {
        let is_whole =
            (memory.start().get() | memory.size().get()).is_multiple_of(P::FRAME_SIZE as u64);
        if !(is_whole && self.setup()?.format().reaches(memory.end())) {
            return Err(VmError::BadRange);
        } else if matches!(memory_type, MemoryType::Device | MemoryType::WriteCombining)
            && self.frames().manages(memory)
        {
            return Err(VmError::IsRam);
        }
        let setup = self.setup()?;
        let is_high = setup.has_windows() && memory.start() >= self.frames().pages().mapped_end();
        let is_reachable = memory_type == MemoryType::WriteBack
            && (is_high || setup.space.has_alias(memory, rights));
        let kind = Kind::Given { start: memory.start(), memory_type, is_reachable, _run: None };
        self.object(memory.size(), rights, kind)
    }

    /// Gives an owner back to a handle from [`MemoryObject::into_raw`], in any context. It refuses and reports an address
    /// at which there is no object.
    ///
    /// # Safety
    ///
    /// If there is one, the caller holds that handle, and gives it up.
    pub unsafe fn object_from_raw(
        &'static self,
        handle: NonNull<u8>,
    ) -> Result<MemoryObject<P>, Misuse> {
        // SAFETY: `into_raw` gave up a reference with the handle, and the caller passes that on once.
        unsafe { Counted::from_checked(&self.objects, handle, |it| it.handles.load(Relaxed) > 0) }
            .map(MemoryObject)
    }
}

impl<P: Mmu> MemoryObject<P> {
    /// Its size, in whole pages.
    #[must_use]
    pub fn size(&self) -> Bytes {
        Bytes::new(self.0.size)
    }

    /// Its `size` bytes from `offset`, for an area of `process`.
    pub(super) fn view(
        &self,
        process: &Record<P>,
        offset: Bytes,
        size: Bytes,
        is_shared: bool,
    ) -> Result<View<P>, VmError> {
        let (bias, end) = (offset.get(), offset.get().saturating_add(size.get()));
        let is_valid = end <= self.0.size
            && self.0.given(end).is_none_or(|it| process.setup.format().reaches(it))
            && bias.is_multiple_of(P::FRAME_SIZE as u64)
            && core::ptr::eq(self.0.owner, process.owner);
        is_valid.then(|| View { object: self.0.clone(), bias, is_shared }).ok_or(VmError::BadRange)
    }

    /// Keeps the handle as a plain address, for [`Processes::object_from_raw`].
    #[must_use = "the object leaks without its handle"]
    pub fn into_raw(self) -> NonNull<u8> {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }
}

impl<P: Mmu> Body<P> {
    /// Whether the kernel can reach its pages, as ordinary memory.
    pub(super) fn is_reachable(&self) -> bool {
        !matches!(self.kind, Kind::Given { is_reachable: false, .. })
    }

    /// Whether the pager is to hear of the first write to a page.
    pub(super) fn is_paged(&self) -> bool {
        matches!(self.kind, Kind::Paged(..))
    }

    pub(super) fn allows(&self, rights: Rights, is_shared: bool) -> bool {
        if is_shared {
            self.rights.contains(rights)
        } else {
            self.is_reachable() && (self.rights | Rights::WRITE).contains(rights)
        }
    }

    /// Where the byte at `offset` lies, if the object is one range of memory.
    pub(super) fn given(&self, offset: u64) -> Option<PhysAddr> {
        let Kind::Given { start, .. } = self.kind else { return None };
        Some(start + Bytes::new(offset))
    }

    /// The page that starts at `offset`. No lock is held.
    pub(super) fn page(&self, offset: u64, writes: bool) -> Result<Supplied<P>, Fault> {
        let (frames, setup) =
            (self.owner.frames(), self.owner.setup().map_err(|_| Fault::Unavailable)?);
        let run = match &self.kind {
            Kind::Given { start, memory_type, .. } => {
                return Ok(Supplied::Given(*start + Bytes::new(offset), *memory_type));
            }
            Kind::Paged(pager, key) => pager.page(*key, Bytes::new(offset), writes)?,
            Kind::Anonymous(pages) => {
                let place = pages.get_or_insert(offset)?;
                if !place.is_completed() {
                    let new = setup.zeroed(frames.request(1).purpose(Purpose::USER))?.into_shared();
                    // Masked, so that whoever waits for it waits for a few instructions.
                    let mut new = Some(new);
                    P::masked(|| _ = place.try_call_once(|| new.take().ok_or(())));
                }
                place.get().and_then(|it| it.share().ok()).ok_or(Fault::OutOfMemory)?
            }
        };
        let is_a_page =
            run.is_from(frames) && run.frames().get() == 1 && setup.reaches(run.start());
        if is_a_page { Ok(Supplied::Counted(run)) } else { Err(Fault::Unavailable) }
    }
}

impl<P: Mmu> Drop for Body<P> {
    fn drop(&mut self) {
        if let (Kind::Paged(pager, key), true) = (&self.kind, *self.is_live.get_mut()) {
            pager.release(*key);
        }
    }
}

impl<P: Mmu> Clone for MemoryObject<P> {
    fn clone(&self) -> Self {
        self.0.handles.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl<P: Mmu> Drop for MemoryObject<P> {
    fn drop(&mut self) {
        self.0.handles.fetch_sub(1, Relaxed);
    }
}

impl<P: Mmu> fmt::Debug for MemoryObject<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryObject")
            .field("size", &self.size())
            .field("rights", &self.0.rights)
            .finish()
    }
}
