//! Processes: a program that forks, two system calls, and a scheduler that runs each to its end.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::format;
use alloc::string::String;
use core::arch::{asm, global_asm};
use core::error::Error;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use framewright::paging::Rights;
use framewright::vm::{Place, Process, Source};
use framewright::{KIB, MIB};
use x86_64::registers::control::Cr2;
use x86_64::structures::idt::PageFaultErrorCode as Cause;

use crate::traps::{CALL, PAGE_FAULT, Registers};
use crate::{Machine, PROCESSES, println};

const FORK: u64 = 1;
const EXIT: u64 = 2;

// Pushes 40 and forks. The parent adds 2 to that word, and the child 0. Each exits with it.
global_asm!(
    ".section .rodata",
    ".global PROGRAM",
    "PROGRAM: push 40",
    "mov eax, {FORK}",
    "int {CALL}",
    "add [rsp], rax",
    "pop rdi",
    "mov eax, {EXIT}",
    "int {CALL}",
    ".org PROGRAM + 32",
    ".text",
    FORK = const FORK,
    EXIT = const EXIT,
    CALL = const CALL,
);

unsafe extern "C" {
    safe static PROGRAM: [u8; 32];
}

struct Task {
    id: u64,
    memory: Process<Machine>,
    registers: Registers,
}

#[derive(Default)]
struct Scheduler {
    /// The first is running.
    tasks: VecDeque<Task>,
    last_id: u64,
    kernel: Registers,
}

static SCHEDULER: AtomicPtr<Scheduler> = AtomicPtr::new(core::ptr::null_mut());

/// Runs the program until it and its children have exited.
pub fn run() -> Result<(), Box<dyn Error>> {
    let memory = PROCESSES.create()?;
    let stack = memory.map(Place::Anywhere, MIB, Rights::READ_WRITE, Source::Anonymous)?;
    let text = memory.map(Place::Anywhere, KIB, Rights::READ_WRITE, Source::Anonymous)?;
    memory.copy_to(text, &PROGRAM)?;
    memory.protect(text, KIB, Rights::READ_EXECUTE)?;

    let mut scheduler = Scheduler::default();
    scheduler.add(memory, Registers::user(text.get(), stack.get() + MIB.get()));
    SCHEDULER.store(&raw mut scheduler, Relaxed);
    // SAFETY: the handler comes back with the same registers, when no task is left.
    unsafe { asm!("int {}", const CALL) };
    Ok(())
}

/// For a trap from user mode, and for the call in `run`.
pub fn on_trap(registers: &mut Registers) {
    // SAFETY: `run` waits meanwhile, and only its CPU runs programs.
    let scheduler = unsafe { &mut *SCHEDULER.load(Relaxed) };
    if !registers.is_user() {
        scheduler.kernel = *registers;
    } else if let Err(end) = scheduler.serve(registers) {
        let task = scheduler.tasks.pop_front().expect("one was running");
        println!("process {} {end}", task.id);
    } else {
        return;
    }
    let next = scheduler.tasks.front().inspect(|task| task.memory.activate());
    *registers = next.map_or(scheduler.kernel, |task| task.registers);
}

impl Scheduler {
    fn add(&mut self, memory: Process<Machine>, registers: Registers) -> u64 {
        self.last_id += 1;
        self.tasks.push_back(Task { id: self.last_id, memory, registers });
        self.last_id
    }

    /// The error says why the running task ends.
    fn serve(&mut self, registers: &mut Registers) -> Result<(), String> {
        let memory = &self.tasks[0].memory;
        match (registers.vector as u8, registers.rax) {
            (CALL, FORK) => {
                let child = Registers { rax: 0, ..*registers };
                registers.rax = memory.fork().map_or(u64::MAX, |it| self.add(it, child));
                Ok(())
            }
            (CALL, EXIT) => Err(format!("exits with {}", registers.rdi)),
            (PAGE_FAULT, _) => {
                let access = match Cause::from_bits_truncate(registers.error_code) {
                    it if it.contains(Cause::INSTRUCTION_FETCH) => Rights::EXECUTE,
                    it if it.contains(Cause::CAUSED_BY_WRITE) => Rights::WRITE,
                    _ => Rights::READ,
                };
                memory.fault(Cr2::read_raw(), access).map_err(|why| format!("is killed: {why}"))
            }
            (vector, _) => Err(format!("is killed by trap {vector}")),
        }
    }
}
