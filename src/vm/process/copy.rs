//! Copies between the kernel and a process, through the direct map or a window. So they never fault, and the process need not be loaded.

use core::ops::ControlFlow;
use core::ptr::NonNull;

use super::pages::Window;
use super::record::Record;
use super::{Fault, Process};
use crate::paging::{Mmu, Rights, Stale, VirtAddr};

/// Is given a part of a page, and the number of bytes before it. Says whether to go on.
type Visit<'a> = &'a mut dyn FnMut(NonNull<[u8]>, usize) -> ControlFlow<()>;

impl<P: Mmu> Record<P> {
    /// Shows `visit` the `size` bytes at `start`, a page at a time. Each stays while it does.
    fn each_part(
        &self,
        start: u64,
        size: usize,
        access: Rights,
        mut visit: Option<Visit<'_>>,
    ) -> Result<(), Fault> {
        let mut done = 0;
        while done < size {
            let address = start.checked_add(done as u64).ok_or(Fault::Unmapped)?;
            let length = (size - done).min(P::FRAME_SIZE - address as usize % P::FRAME_SIZE);
            let flow = self.with_page(address, access, |found| {
                let memory = self.memory_at(found, address).ok_or(Fault::Forbidden)?;
                let Some(visit) = &mut visit else { return Ok(ControlFlow::Continue(())) };
                let is_code =
                    access.contains(Rights::WRITE) && found.area.rights.contains(Rights::EXECUTE);
                // SAFETY: the kernel reaches the page, which stays while the gate is held, and is not at null.
                let (flow, is_synced) = unsafe {
                    self.setup.with_memory(memory, Window::First, |start| {
                        let bytes =
                            NonNull::slice_from_raw_parts(NonNull::new_unchecked(start), length);
                        (visit(bytes, done), !is_code || P::sync_code(bytes.as_ptr()))
                    })
                };
                if !is_synced {
                    self.setup.flush(self, Stale::Code);
                }
                Ok(flow)
            })?;
            done = if flow.is_break() { size } else { done + length };
        }
        Ok(())
    }
}

/// These take time in the bytes, and mask interrupts for a page at a time. They resolve faults as [`fault`](Self::fault) does,
/// but wait for another thread's call on the process, so they are not for an interrupt handler.
impl<P: Mmu> Process<P> {
    /// Reads the bytes at `address` into `buffer`.
    ///
    /// # Errors
    ///
    /// What the process would get for the first byte that it could not read. `buffer` may then have changed.
    pub fn copy_from(&self, address: impl Into<VirtAddr>, buffer: &mut [u8]) -> Result<(), Fault> {
        self.read(address.into(), buffer, &|_| false)
    }

    /// Reads the string at `address` into `buffer`, and returns it without its NUL. `None` if that does not fit.
    ///
    /// # Errors
    ///
    /// As for [`copy_from`](Self::copy_from). No page after that of the NUL is touched.
    pub fn copy_string<'a>(
        &self,
        address: impl Into<VirtAddr>,
        buffer: &'a mut [u8],
    ) -> Result<Option<&'a [u8]>, Fault> {
        self.read(address.into(), buffer, &|part| part.contains(&0))?;
        // A byte at a time, since those after the NUL's page have not been written.
        Ok(buffer.iter().position(|&byte| byte == 0).map(|end| &buffer[..end]))
    }

    fn read(
        &self,
        address: VirtAddr,
        buffer: &mut [u8],
        is_last: &dyn Fn(&[u8]) -> bool,
    ) -> Result<(), Fault> {
        let size = buffer.len();
        let read = &mut |bytes: NonNull<[u8]>, done: usize| {
            let part = &mut buffer[done..done + bytes.len()];
            // SAFETY: the bytes are a process's, and stay. What a program writes meanwhile may be copied or not.
            unsafe { bytes.cast::<u8>().as_ptr().copy_to(part.as_mut_ptr(), part.len()) };
            if is_last(part) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        self.0.each_part(address.get(), size, Rights::READ, Some(read))
    }

    /// Writes `bytes` at `address`. To load a program, map it writable, copy, and [`protect`](Self::protect) it.
    ///
    /// # Errors
    ///
    /// What the process would get for the first byte that it could not write. Nothing has been written, unless another
    /// thread changed the range or forked meanwhile.
    pub fn copy_to(&self, address: impl Into<VirtAddr>, bytes: &[u8]) -> Result<(), Fault> {
        let address = address.into().get();
        if address as usize % P::FRAME_SIZE + bytes.len() > P::FRAME_SIZE {
            self.0.each_part(address, bytes.len(), Rights::WRITE, None)?;
        }
        let write = &mut |part: NonNull<[u8]>, done: usize| {
            let source = &bytes[done..][..part.len()];
            // SAFETY: the part is a process's to write, and stays.
            unsafe { part.cast::<u8>().as_ptr().copy_from(source.as_ptr(), source.len()) };
            ControlFlow::Continue(())
        };
        self.0.each_part(address, bytes.len(), Rights::WRITE, Some(write))
    }
}
