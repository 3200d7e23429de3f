//! The servers that figures belong to.

use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Server {
    Apiserver,
    /// Build 0 is the one under test, and the others are the baselines.
    Proxy {
        build: usize,
        mode: Mode,
    },
    Floor,
    KubectlProxy,
    /// The upstream of `scale`.
    Generator,
}

/// How the proxy answers fresh reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    Default,
    Etcd,
    /// Without etcd, and with `cache.maxStaleness`.
    MaxStaleness,
}

impl Server {
    pub const KUBEVEIL: Self = Self::under_test(Mode::Default);
    pub const WITH_ETCD: Self = Self::under_test(Mode::Etcd);
    pub const WITH_MAX_STALENESS: Self = Self::under_test(Mode::MaxStaleness);

    const fn under_test(mode: Mode) -> Self {
        Self::Proxy { build: 0, mode }
    }

    pub fn is_kubeveil(self) -> bool {
        matches!(self, Self::Proxy { .. })
    }

    pub fn uses_etcd(self) -> bool {
        matches!(
            self,
            Self::Proxy {
                mode: Mode::Etcd,
                ..
            }
        )
    }

    pub fn is_baseline_of(self, other: Self) -> bool {
        matches!(self, Self::Proxy { build: 1.., mode } if other == Self::under_test(mode))
    }
}

impl std::fmt::Display for Server {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Apiserver => out.write_str("kube-apiserver"),
            Self::Generator => out.write_str("the generator"),
            Self::Floor => out.write_str("floor"),
            Self::KubectlProxy => out.write_str("kubectl proxy"),
            Self::Proxy { build, mode } => {
                let mode = match mode {
                    Mode::Default => "",
                    Mode::Etcd => " + etcd",
                    Mode::MaxStaleness => " + maxStaleness",
                };
                match build {
                    0 => write!(out, "kubeveil{mode}"),
                    _ => write!(out, "baseline {build}{mode}"),
                }
            }
        }
    }
}

impl Serialize for Server {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
