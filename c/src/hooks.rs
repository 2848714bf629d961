//! The kernel's functions, which the library calls.

use core::ffi::c_char;
use core::fmt::{self, Write};
use core::marker::PhantomData;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};
use core::{mem, ptr};

use framewright::platform::{BootCpu, Cpus};
use framewright::{AllocError, CpuId, FrameCount, NodeId, TaskId};

use crate::status::*;
use crate::{MEMORY, vm};

/// The kernel's functions. Any may be NULL. Except for `yield_now`, `print` and `reclaim`, each can be
/// called in any context, a handler included, and must neither block nor allocate.
#[repr(C)]
pub struct fw_hooks {
    /// The running CPU, counted from 0, which chooses its cache. Without this all CPUs share one, which
    /// is correct but slower. With `interrupt_cpu` it must be exact, and below `cpus` of fw_config.
    pub cpu_id: Option<extern "C" fn() -> u32>,
    /// The running CPU's NUMA node, where requests look first.
    pub cpu_node: Option<extern "C" fn() -> u16>,
    /// Whether this is a task that may wait, not a handler. `reclaim` needs it.
    pub may_block: Option<extern "C" fn() -> bool>,
    /// Any number that tells the running task from all others. With it, a request that may block waits
    /// for another task that is in `reclaim`; without it, the request may fail meanwhile.
    pub task_id: Option<extern "C" fn() -> usize>,
    /// Lets other tasks run during that wait. Without this the request spins.
    pub yield_now: Option<extern "C" fn()>,
    /// Takes `length` bytes of text, with no terminating zero: a part of a line, or several lines.
    /// It is called by fw_report, to explain a failure of fw_init, fw_vm_init or fw_validate, and to say
    /// why the library stops.
    pub print: Option<extern "C" fn(text: *const c_char, length: usize)>,
    /// Hears of each free that was refused. The address is physical for frames, else virtual. Without
    /// this, a call that returns no status, such as fw_realloc, prints the fault and the address, and stops
    /// at an undefined instruction.
    pub bad_free: Option<extern "C" fn(why: fw_status, address: u64)>,
    /// Hears that free memory has fallen below the mark of fw_set_watermark.
    pub low_memory: Option<extern "C" fn(free_frames: u64)>,
    /// Hears of each request that fails for want of frames.
    pub out_of_memory: Option<extern "C" fn(wanted_frames: u64, free_frames: u64)>,
    /// Gives memory back, such as a page cache's, before a request fails. It returns about how many
    /// frames it freed, and is called again while that is not 0. It runs only with interrupts
    /// unmasked and where `may_block` is true, but then inside any allocation: so it must not wait
    /// for a lock that is ever held across one. It may allocate and free.
    pub reclaim: Option<extern "C" fn(wanted_frames: u64) -> u64>,
    /// Sends a CPU the interrupt whose handler calls fw_vm_serve, and does not wait. It returns false
    /// instead if the kernel has not begun to start that CPU, or has powered it down. fw_vm_init needs it
    /// for several x86 CPUs, and on RISC-V without the SBI's remote fence.
    pub interrupt_cpu: Option<extern "C" fn(cpu: u32) -> bool>,
    /// As `reclaim`, for memory that can be given back without blocking, such as clean pages. It runs inside
    /// any allocation, in a handler too, and on several CPUs at once. It may free, but not allocate.
    pub reclaim_nonblocking: Option<extern "C" fn(wanted_frames: u64) -> u64>,
    /// The distance from one NUMA node to another, as in ACPI's SLIT. A request that its CPU's node cannot
    /// serve tries the nearest first; without this, the lowest number.
    pub node_distance: Option<extern "C" fn(from: u16, to: u16) -> u8>,
}

/// A function pointer of type `F` that one CPU may replace while others call it.
struct Hook<F>(AtomicPtr<()>, PhantomData<F>);

impl<F: Copy> Hook<F> {
    /// # Safety
    ///
    /// `F` is a function pointer.
    const unsafe fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// `None` leaves it as it is.
    fn set(&self, hook: Option<F>) {
        // SAFETY: `F` is a function pointer.
        hook.inspect(|hook| self.0.store(unsafe { mem::transmute_copy(hook) }, Release));
    }

    #[inline(always)]
    fn get(&self) -> Option<F> {
        // SAFETY: null, or what `set` stored. Acquire lets the hook see what its setter prepared.
        unsafe { mem::transmute_copy(&self.0.load(Acquire)) }
    }
}

macro_rules! hooks {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {$(
        // SAFETY: the type is a function pointer.
        static $name: Hook<extern "C" fn($($argument),*) $(-> $result)?> = unsafe { Hook::new() };
    )*};
}

hooks! {
    CPU_ID: fn() -> u32;
    CPU_NODE: fn() -> u16;
    MAY_BLOCK: fn() -> bool;
    TASK_ID: fn() -> usize;
    YIELD_NOW: fn();
    PRINT: fn(*const c_char, usize);
    BAD_FREE: fn(fw_status, u64);
    LOW_MEMORY: fn(u64);
    OUT_OF_MEMORY: fn(u64, u64);
    RECLAIM: fn(u64) -> u64;
    RECLAIM_NONBLOCKING: fn(u64) -> u64;
    INTERRUPT_CPU: fn(u32) -> bool;
    NODE_DISTANCE: fn(u16, u16) -> u8;
}

/// Sets the hooks that are not NULL, before or after fw_init. The others stay as they are.
/// FW_BAD_ARGUMENT for a `reclaim` that could never run, for want of `may_block`.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_set_hooks(hooks: *const fw_hooks) -> fw_status {
    static HAS_RECLAIMER: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

    status(|| {
        // SAFETY: the header's rule on pointers.
        let hooks = unsafe { argument(hooks) }?;
        require(hooks.reclaim.is_none() || hooks.may_block.or(MAY_BLOCK.get()).is_some())?;
        CPU_ID.set(hooks.cpu_id);
        CPU_NODE.set(hooks.cpu_node);
        MAY_BLOCK.set(hooks.may_block);
        TASK_ID.set(hooks.task_id);
        YIELD_NOW.set(hooks.yield_now);
        PRINT.set(hooks.print);
        BAD_FREE.set(hooks.bad_free);
        LOW_MEMORY.set(hooks.low_memory);
        OUT_OF_MEMORY.set(hooks.out_of_memory);
        RECLAIM.set(hooks.reclaim);
        RECLAIM_NONBLOCKING.set(hooks.reclaim_nonblocking);
        INTERRUPT_CPU.set(hooks.interrupt_cpu);
        NODE_DISTANCE.set(hooks.node_distance);

        let frames = MEMORY.frames();
        // Any hook at all keeps a bad free from stopping the program.
        if hooks.bad_free.is_some() {
            frames.on_misuse(|misuse| {
                if cfg!(feature = "debug") {
                    print(format_args!("{misuse}\n"));
                }
                if let Some(hook) = BAD_FREE.get() {
                    hook(misuse.kind.into(), misuse.address);
                }
            });
        }
        frames.on_out_of_memory(|error| {
            if let (Some(hook), AllocError::OutOfMemory { asked, free, .. }) =
                (OUT_OF_MEMORY.get(), error)
                && !vm::is_in_map()
            {
                hook(asked.get(), free.get());
            }
        });
        // A reclaimer cannot be removed, so one is added for good and looks the hook up.
        if hooks.reclaim_nonblocking.is_some() && !HAS_RECLAIMER[0].swap(true, Release) {
            let reclaim = |wanted: FrameCount| {
                RECLAIM_NONBLOCKING.get().map_or(0, |hook| hook(wanted.get())).into()
            };
            frames.add_nonblocking_reclaimer(reclaim).map_err(|_| FW_TOO_MANY)?;
        }
        if hooks.reclaim.is_some() && !HAS_RECLAIMER[1].swap(true, Release) {
            let reclaim =
                |wanted: FrameCount| RECLAIM.get().map_or(0, |hook| hook(wanted.get())).into();
            frames.add_reclaimer(reclaim).map_err(|_| FW_TOO_MANY)?;
        }
        Ok(())
    })
}

/// What the kernel's hooks say about the running CPU.
pub(crate) struct Current;

impl Current {
    pub(crate) fn has_ids() -> bool {
        CPU_ID.get().is_some()
    }

    /// A CPU that cannot tell itself from the others would answer their interrupts, and not its own.
    pub(crate) fn interrupts_without_ids() -> bool {
        INTERRUPT_CPU.get().is_some() && !Self::has_ids()
    }
}

impl Cpus for Current {
    const HAVE_CACHES: bool = !cfg!(feature = "no-caches");

    #[inline]
    fn id() -> CpuId {
        CpuId::new(CPU_ID.get().map_or(0, |hook| hook() as usize))
    }

    fn interrupter() -> Option<fn(CpuId) -> bool> {
        let interrupt = |cpu: CpuId| INTERRUPT_CPU.get().is_some_and(|hook| hook(cpu.get() as u32));
        INTERRUPT_CPU.get().map(|_| interrupt as _)
    }

    #[inline]
    fn node() -> NodeId {
        NodeId::new(CPU_NODE.get().map_or(0, |hook| hook()))
    }

    fn may_block() -> bool {
        MAY_BLOCK.get().is_some_and(|hook| hook())
    }

    fn task() -> Option<TaskId> {
        TASK_ID.get().map(|hook| TaskId::new(hook()))
    }

    fn yield_now() {
        YIELD_NOW.get().map_or_else(BootCpu::yield_now, |hook| hook());
    }
}

pub(crate) fn hears_of_misuse() -> bool {
    BAD_FREE.get().is_some()
}

pub(crate) fn distance(from: NodeId, to: NodeId) -> u8 {
    NODE_DISTANCE.get().map_or(0, |hook| hook(from.get(), to.get()))
}

pub(crate) fn low_memory(free: FrameCount) {
    if let Some(hook) = LOW_MEMORY.get() {
        hook(free.get());
    }
}

/// Sends `text` to the print hook, and returns whether there is one.
pub(crate) fn print(text: fmt::Arguments) -> bool {
    struct Console(extern "C" fn(*const c_char, usize));

    impl Write for Console {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0(text.as_ptr().cast(), text.len());
            Ok(())
        }
    }

    PRINT.get().is_some_and(|hook| Console(hook).write_fmt(text).is_ok())
}
