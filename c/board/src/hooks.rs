//! The program's hooks, and the notice of low memory.

use core::cell::Cell;
use core::ffi::{c_char, c_int};
use core::fmt;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use critical_section::Mutex;
use framewright::arena::c_exports::write_to;
use framewright::{Misuse, MisuseKind};

use crate::heap;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct fw_board_hooks {
    print: Option<extern "C" fn(*const c_char, usize)>,
    pub(crate) misuse: Option<extern "C" fn(c_int, usize)>,
    out_of_memory: Option<extern "C" fn(usize)>,
    low_memory: Option<extern "C" fn(usize)>,
    pub(crate) task_id: Option<extern "C" fn() -> usize>,
}

static HOOKS: Mutex<Cell<fw_board_hooks>> = Mutex::new(Cell::new(fw_board_hooks {
    print: None,
    misuse: None,
    out_of_memory: None,
    low_memory: None,
    task_id: None,
}));
static IS_TOLD: AtomicBool = AtomicBool::new(false);
static WATERMARK: AtomicUsize = AtomicUsize::new(0);
static IS_LOW: Mutex<Cell<bool>> = Mutex::new(Cell::new(false));

pub(crate) fn hooks() -> fw_board_hooks {
    critical_section::with(|section| HOOKS.borrow(section).get())
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_set_hooks(new: Option<&fw_board_hooks>) {
    let Some(new) = new else { return };
    critical_section::with(|section| {
        HOOKS.borrow(section).update(|old| fw_board_hooks {
            print: new.print.or(old.print),
            misuse: new.misuse.or(old.misuse),
            out_of_memory: new.out_of_memory.or(old.out_of_memory),
            low_memory: new.low_memory.or(old.low_memory),
            task_id: new.task_id.or(old.task_id),
        });
    });
    heap().on_out_of_memory(|request| {
        // Only once, since the hook that prints may itself allocate.
        if heap().used() + heap().free() == 0 && !IS_TOLD.load(Relaxed) {
            IS_TOLD.store(true, Relaxed);
            print(format_args!(
                "framewright: the heap has no RAM; see FW_BOARD_HEAP in its header\n"
            ));
        }
        hooks().out_of_memory.inspect(|hook| hook(request.size.get() as usize));
    });
    if new.misuse.is_some() {
        heap().on_misuse(hear);
    }
}

fn hear(misuse: Misuse) {
    if cfg!(feature = "debug") {
        print(format_args!("{misuse}\n"));
    }
    let kind = match misuse.kind {
        MisuseKind::Double => 1,
        MisuseKind::Foreign => 2,
        MisuseKind::Interior => 3,
        _ => 4,
    };
    hooks().misuse.inspect(|hook| hook(kind, misuse.address as usize));
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_set_watermark(bytes: usize) {
    critical_section::with(|section| IS_LOW.borrow(section).set(false));
    WATERMARK.store(bytes, Relaxed);
}

/// Makes a request, which may take the free bytes below the watermark.
#[inline(always)]
pub(crate) fn watch<R>(request: impl FnOnce() -> R) -> R {
    #[inline(never)]
    fn look(may_fall: bool) {
        let (free, has_fallen) = critical_section::with(|section| {
            let (free, state) = (heap().plain_free().now.get() as usize, IS_LOW.borrow(section));
            let is_low = free < WATERMARK.load(Relaxed) && (may_fall || state.get());
            (free, !state.replace(is_low) && is_low)
        });
        hooks().low_memory.filter(|_| has_fallen).inspect(|hook| hook(free));
    }

    if WATERMARK.load(Relaxed) == 0 {
        return request();
    }
    // A free or a new bank may have ended the last shortage.
    look(false);
    let result = request();
    look(true);
    result
}

pub(crate) fn print(text: fmt::Arguments) {
    if let Some(hook) = hooks().print {
        write_to(|piece| hook(piece.as_ptr().cast(), piece.len()), text);
    }
}
