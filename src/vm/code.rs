//! Memory for a module or a JIT, which is never writable and executable at once.

use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};
use core::{fmt, iter, slice};

use super::areas::Owner;
use super::block::{pointer, size_in_usize};
use super::direct_map::{Alias, Work};
use super::ranges::editor::Editor;
use super::space::AnySpace;
use super::tables::virt;
use super::walker::Span;
use super::{KernelSpace, VmError};
use crate::paging::{Mmu, Rights, Stale};
use crate::platform::Native;
use crate::{Bytes, Misuse, PhysRange};

/// A block whose first pages can be [sealed](Self::seal) as code, from [`KernelSpace::code`]. The rest stays data, within
/// reach of that code's relative addresses.
///
/// Sealing, unsealing and the drop of a sealed block [wait](KernelSpace#calls-that-wait), take time in the sealed pages,
/// and are not for an interrupt handler.
#[must_use = "the block is freed when it is dropped"]
pub struct Code<P: Mmu = Native> {
    space: &'static KernelSpace<P>,
    start: usize,
    size: usize,
    /// Whole pages.
    sealed: usize,
}

impl<P: Mmu> KernelSpace<P> {
    /// A zeroed block of `size` bytes in small pages, all of it writable until some is sealed.
    ///
    /// # Errors
    ///
    /// As for [`vmalloc`](Self::vmalloc).
    pub fn code(&'static self, size: impl Into<Bytes>) -> Result<Code<P>, VmError> {
        let size = size_in_usize(size);
        Ok(Code { space: self, start: self.alloc_zeroed(Owner::Code, size)?, size, sealed: 0 })
    }

    /// Gives an owner back to a block from [`Code::into_raw`].
    ///
    /// # Errors
    ///
    /// As for [`free`](Self::free), to which all else is foreign here.
    ///
    /// # Safety
    ///
    /// The caller holds the block as a plain address.
    pub unsafe fn code_from_raw(&'static self, start: NonNull<u8>) -> Result<Code<P>, Misuse> {
        self.checked(start, |space, start| {
            let area = space.areas.owned_at(start, |owner| owner == Owner::Code)?;
            let (span, mut sealed) = (Span::at(start as u64, area.mapped.len() as u64), 0);
            let count: Work<'_, P> = &mut |Editor { walker, .. }, part| {
                let is_sealed = |entry| !walker.format().is_writable(entry);
                walker.each_page(part, &mut |_, entry, _| sealed += usize::from(is_sealed(entry)));
                Ok(())
            };
            // SAFETY: it only reads the block's entries. If the tables are not known, nothing has been sealed.
            let _ = unsafe { self.edit_running(span, count) };
            Ok(Code { space: self, start, size: area.given.len(), sealed: sealed * P::FRAME_SIZE })
        })
    }
}

impl<P: Mmu> Code<P> {
    /// The whole block.
    #[must_use]
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(pointer(self.start), self.size)
    }

    /// The bytes after the sealed pages.
    pub fn writable(&mut self) -> &mut [u8] {
        let sealed = self.sealed.min(self.size);
        // SAFETY: those bytes are mapped for writing, initialised and this block's alone.
        unsafe {
            slice::from_raw_parts_mut(pointer(self.start + sealed).as_ptr(), self.size - sealed)
        }
    }

    /// Makes the first `size` bytes, rounded up to pages, executable and read-only, and the rest writable; so 0 unseals all.
    /// Every CPU then fetches what was written.
    ///
    /// The sealed frames become read-only in the direct map too, where that [can be split](VmError::InHugePage).
    ///
    /// # Errors
    ///
    /// [`VmError::BadSize`] for more than the block, [`VmError::Alloc`] for a page table, and [`VmError::NotSupported`].
    /// After either of the last two, nothing is sealed.
    pub fn seal(&mut self, size: impl Into<Bytes>) -> Result<(), VmError> {
        let size =
            Some(size_in_usize(size)).filter(|&it| it <= self.size).ok_or(VmError::BadSize)?;
        let (old, new) = (core::mem::take(&mut self.sealed), size.next_multiple_of(P::FRAME_SIZE));
        if old > 0 {
            self.protect(old, Rights::READ)?;
            self.restore(old, usize::MAX);
        }
        if new > 0 {
            self.protect(new, Rights::READ)?;
            for (done, run) in self.runs(new).enumerate() {
                // SAFETY: the frames are the block's, and only it reaches them.
                match unsafe { self.space.change_alias(run, Alias::Writable(false)) } {
                    Ok(_) | Err(VmError::InHugePage(_)) => {}
                    Err(error) => {
                        self.restore(new, done);
                        return Err(error);
                    }
                }
            }
            // SAFETY: the bytes are mapped.
            unsafe { P::sync_code(ptr::slice_from_raw_parts(pointer(self.start).as_ptr(), new)) };
            self.protect(new, Rights::READ_EXECUTE)?;
            self.space.flush_all(Stale::Code);
            self.sealed = new;
        }
        Ok(())
    }

    /// Keeps the block as it is and returns its address, for [`KernelSpace::code_from_raw`].
    #[must_use = "the block leaks without its address"]
    pub fn into_raw(self) -> NonNull<u8> {
        pointer(ManuallyDrop::new(self).start)
    }

    /// Sets the rights of the first `size` bytes. If it has worked once, it does not fail.
    fn protect(&self, size: usize, rights: Rights) -> Result<(), VmError> {
        let span = Span::at(self.start as u64, size as u64);
        // SAFETY: the entries are the block's, which is borrowed, and are all of small pages.
        unsafe {
            self.space.edit_running(span, &mut |editor, part| {
                let format = editor.walker.format();
                editor.change(part, &|entry, _| format.with_rights(entry, rights));
                Ok(())
            })
        }
    }

    /// Makes the first `size` bytes writable, and so many of their `runs` in the direct map.
    fn restore(&self, size: usize, runs: usize) {
        for run in self.runs(size).take(runs) {
            // SAFETY: the frames are the block's, and are not executable. It fails only where sealing did.
            let _ = unsafe { self.space.change_alias(run, Alias::Writable(true)) };
        }
        let _ = self.protect(size, Rights::READ_WRITE);
    }

    /// The memory behind the first `size` bytes, with neighbours joined.
    fn runs(&self, size: usize) -> impl Iterator<Item = PhysRange> {
        let pages = (self.start..self.start + size).step_by(P::FRAME_SIZE);
        let mut frames = pages.filter_map(|page| self.space.translate(virt(page))).peekable();
        iter::from_fn(move || {
            let mut run = PhysRange::at(frames.next()?, Bytes::of(P::FRAME_SIZE));
            while frames.next_if_eq(&run.end()).is_some() {
                run = PhysRange::at(run.start(), run.size() + Bytes::of(P::FRAME_SIZE));
            }
            Some(run)
        })
    }
}

impl<P: Mmu> Drop for Code<P> {
    fn drop(&mut self) {
        if let (Ok(()), Ok(space)) = (self.seal(0), self.space.started()) {
            // SAFETY: this is the owner.
            unsafe { space.free_owned(self.start) };
        }
    }
}

impl<P: Mmu> fmt::Debug for Code<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Code").field("bytes", &self.as_ptr()).field("sealed", &self.sealed).finish()
    }
}
