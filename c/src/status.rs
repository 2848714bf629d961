//! Error codes, and the checks on the pointers that C passes.

use core::ffi::{CStr, c_char, c_int};
use core::ptr::NonNull;

use framewright::vm::Fault;
use framewright::{AllocError, ClaimError, HoldError, InitError, Misuse, MisuseKind};

pub(crate) use fw_status::*;

/// How a call ended. A call that fails changes no live allocation.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum fw_status {
    FW_OK = 0,
    /// A null or misaligned pointer, an unknown flag or kind, or an impossible size or alignment.
    FW_BAD_ARGUMENT = 1,
    /// No free memory satisfies the request.
    FW_NO_MEMORY = 2,
    FW_NOT_STARTED = 3,
    FW_ALREADY_STARTED = 4,
    /// The memory is already free.
    FW_DOUBLE_FREE = 5,
    /// The memory is not from this allocator, or not from this part of it.
    FW_FOREIGN = 6,
    /// The address is inside an allocation, not at its start.
    FW_INTERIOR = 7,
    /// The allocation has another size.
    FW_WRONG_SIZE = 8,
    /// The memory or the cache is in use.
    FW_BUSY = 9,
    /// The address is not in the direct map.
    FW_NOT_MAPPED = 10,
    /// A limit that the call states has been reached.
    FW_TOO_MANY = 11,
    /// Something has written over the allocator's records, or to freed memory.
    FW_CORRUPT = 12,
    /// The process has no area at the address.
    FW_UNMAPPED = 13,
    /// The area or the object does not allow that.
    FW_FORBIDDEN = 14,
    /// The pager could not supply the page.
    FW_UNAVAILABLE = 15,
    /// The running page tables are of an unknown format or cannot do that, or this is not the debug library.
    FW_NOT_SUPPORTED = 16,
}

pub(crate) type Result<T, E = fw_status> = core::result::Result<T, E>;

/// A few words for a status, such as "double free". Never NULL.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_status_text(status: c_int) -> *const c_char {
    const TEXTS: [(fw_status, &CStr); 17] = [
        (FW_OK, c"success"),
        (FW_BAD_ARGUMENT, c"bad argument"),
        (FW_NO_MEMORY, c"out of memory"),
        (FW_NOT_STARTED, c"not started"),
        (FW_ALREADY_STARTED, c"already started"),
        (FW_DOUBLE_FREE, c"double free"),
        (FW_FOREIGN, c"not from this allocator"),
        (FW_INTERIOR, c"not the start of an allocation"),
        (FW_WRONG_SIZE, c"wrong size"),
        (FW_BUSY, c"in use"),
        (FW_NOT_MAPPED, c"not in the direct map"),
        (FW_TOO_MANY, c"too many"),
        (FW_CORRUPT, c"memory is corrupt"),
        (FW_UNMAPPED, c"not mapped"),
        (FW_FORBIDDEN, c"not allowed"),
        (FW_UNAVAILABLE, c"the page is unavailable"),
        (FW_NOT_SUPPORTED, c"not supported"),
    ];
    let known = TEXTS.iter().find(|(known, _)| *known as c_int == status);
    known.map_or(c"unknown status", |(_, text)| text).as_ptr()
}

impl From<Result<()>> for fw_status {
    fn from(outcome: Result<()>) -> Self {
        outcome.err().unwrap_or(FW_OK)
    }
}

impl From<Misuse> for fw_status {
    /// A status is easily ignored, so the debug library prints the report, unless the hook's call has.
    fn from(misuse: Misuse) -> Self {
        if cfg!(feature = "debug") && !crate::hooks::hears_of_misuse() {
            crate::hooks::print(format_args!("{misuse}\n"));
        }
        misuse.kind.into()
    }
}

impl From<MisuseKind> for fw_status {
    fn from(kind: MisuseKind) -> Self {
        match kind {
            MisuseKind::Double => FW_DOUBLE_FREE,
            MisuseKind::Foreign => FW_FOREIGN,
            MisuseKind::Interior => FW_INTERIOR,
            MisuseKind::WrongSize => FW_WRONG_SIZE,
            _ => FW_CORRUPT,
        }
    }
}

impl From<AllocError> for fw_status {
    fn from(error: AllocError) -> Self {
        match error {
            AllocError::BadRequest => FW_BAD_ARGUMENT,
            AllocError::NotStarted => FW_NOT_STARTED,
            _ => FW_NO_MEMORY,
        }
    }
}

impl From<InitError> for fw_status {
    fn from(error: InitError) -> Self {
        match error {
            InitError::AlreadyStarted => FW_ALREADY_STARTED,
            InitError::NotStarted => FW_NOT_STARTED,
            InitError::NoMemory | InitError::MetadataDoesNotFit { .. } => FW_NO_MEMORY,
            _ => FW_BAD_ARGUMENT,
        }
    }
}

impl From<ClaimError> for fw_status {
    fn from(error: ClaimError) -> Self {
        if matches!(error, ClaimError::Busy { .. }) { FW_BUSY } else { FW_FOREIGN }
    }
}

impl From<HoldError> for fw_status {
    fn from(error: HoldError) -> Self {
        match error {
            HoldError::Misuse(misuse) => misuse.into(),
            HoldError::TooManyHolders => FW_TOO_MANY,
            HoldError::NoMemory => FW_NO_MEMORY,
            HoldError::EmptyPart => FW_BAD_ARGUMENT,
            _ => FW_BUSY,
        }
    }
}

impl From<Fault> for fw_status {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Unmapped => FW_UNMAPPED,
            Fault::Forbidden => FW_FORBIDDEN,
            Fault::OutOfMemory => FW_NO_MEMORY,
            _ => FW_UNAVAILABLE,
        }
    }
}

/// [`FW_BAD_ARGUMENT`] unless `condition` holds.
pub(crate) fn require(condition: bool) -> Result<()> {
    if condition { Ok(()) } else { Err(FW_BAD_ARGUMENT) }
}

/// A block or a handle, which the library checks itself unless it is null.
pub(crate) fn non_null<T>(pointer: *mut T) -> Result<NonNull<u8>> {
    NonNull::new(pointer.cast()).ok_or(FW_BAD_ARGUMENT)
}

/// The status of a call that has no result.
pub(crate) fn status(work: impl FnOnce() -> Result<()>) -> fw_status {
    work().into()
}

/// Borrows an argument.
///
/// # Safety
///
/// `pointer` is null, misaligned, or points to a `T` that lasts for `'a`.
pub(crate) unsafe fn argument<'a, T>(pointer: *const T) -> Result<&'a T> {
    require(!pointer.is_null() && pointer.is_aligned())?;
    // SAFETY: it has just been found aligned and not null, so it points to a `T` that lasts.
    Ok(unsafe { &*pointer })
}

/// Runs `work` and writes its result to `out`, which is checked first so that nothing can leak.
///
/// # Safety
///
/// `out` is null, misaligned, or can be written.
pub(crate) unsafe fn answer<T>(out: *mut T, work: impl FnOnce() -> Result<T>) -> fw_status {
    status(|| {
        require(!out.is_null() && out.is_aligned())?;
        let result = work()?;
        // SAFETY: it has been found aligned and not null, so it can be written.
        unsafe { out.write(result) };
        Ok(())
    })
}
