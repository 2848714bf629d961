#![no_std]
#![no_main]

#[riscv_rt::entry]
fn main() -> ! {
    firmware::run("RV32 virt", [])
}
