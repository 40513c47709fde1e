//! Which instruction sets this CPU has, and running a kernel on one.

use super::Kernel;

/// An instruction set that this CPU supports. No other can be constructed, which makes [`Isa::run`]
/// safe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa(Level);

/// In order of width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Scalar,
    Neon,
    Avx2,
    Avx512,
}

const LEVELS: [Level; 4] = [Level::Scalar, Level::Neon, Level::Avx2, Level::Avx512];

impl Level {
    fn name(self) -> &'static str {
        ["scalar", "neon", "avx2", "avx512"][self as usize]
    }

    fn is_supported(self) -> bool {
        match self {
            Level::Scalar => true,
            Level::Neon => cfg!(target_arch = "aarch64"),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => {
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("fma")
                    && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                Level::Avx2.is_supported()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(not(target_arch = "x86_64"))]
            _ => false,
        }
    }
}

/// The family of this CPU, if AMD made it: 23 for Zen 1 and 2, 25 for Zen 3 and 4, 26 for Zen 5.
pub fn amd_family() -> Option<u32> {
    #[cfg(target_arch = "x86_64")]
    {
        // SAFETY: every x86-64 CPU has these two leaves. Newer compilers know that.
        #[allow(unused_unsafe)]
        let [vendor, model] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
        let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
        let family = (model.eax >> 8 & 0xf) + (model.eax >> 20 & 0xff);
        (name.as_flattened() == b"AuthenticAMD").then_some(family)
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}

impl Isa {
    /// Every supported instruction set, narrowest first.
    pub fn available() -> impl Iterator<Item = Isa> {
        LEVELS.into_iter().filter(|l| l.is_supported()).map(Isa)
    }

    /// The widest supported instruction set that is no wider than the one named by `cap`.
    /// Returns `None` if `cap` is not the name of an instruction set.
    pub fn widest(cap: Option<&str>) -> Option<Isa> {
        let name = cap.unwrap_or(Level::Avx512.name());
        let cap = LEVELS.into_iter().find(|level| level.name() == name)?;
        let allowed = Isa::available().filter(|isa| isa.0 <= cap);
        Some(allowed.last().unwrap_or(Isa(Level::Scalar)))
    }

    pub fn name(self) -> &'static str {
        self.0.name()
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            // SAFETY: an `Isa` holds only a supported level.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { super::avx512::run(kernel) },
            // SAFETY: an `Isa` holds only a supported level.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { super::avx2::run(kernel) },
            #[cfg(target_arch = "aarch64")]
            Level::Neon => kernel.run::<super::neon::Neon>(),
            _ => kernel.run::<super::scalar::Scalar>(),
        }
    }
}
