#![no_std]
#![no_main]

#[riscv_rt::entry]
fn main() -> ! {
    firmware::run("HiFive1 Rev B", [])
}
