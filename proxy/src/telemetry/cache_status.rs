//! Where an answer came from, as `Cache-Status` (RFC 9211) and the metrics tell it.

use http::HeaderValue;

macro_rules! reasons {
    ($($(#[doc = $doc:literal])+ $variant:ident = $name:literal,)+) => {
        /// Why a read was not served from a store.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Bypass {
            $($(#[doc = $doc])+ $variant,)+
        }

        impl Bypass {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            /// The reason in words.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => concat!($($doc),+).trim_start(),)+
                }
            }

            fn header(self) -> &'static str {
                match self {
                    $(Self::$variant => concat!("kubeveil; fwd=bypass; detail=", $name),)+
                }
            }
        }
    };
}

reasons! {
    /// The resource is in `cache.never`, or is Secrets or Events and not in `cache.allow`.
    Never = "never",
    /// Its store is being filled, or is not opened for one read.
    Filling = "filling",
    /// The read must be fresh, and a proof of that would cost more or did not come in time.
    Unproven = "unproven",
    /// A watch took its initial state from the apiserver, and goes on from the store.
    InitialState = "initial-state",
    /// The Table has a row or a form that the cache cannot reproduce.
    Table = "table",
    /// The caller may not, or the apiserver would not say.
    Unauthorized = "unauthorized",
    /// The proxy's own identity may not list and watch the resource there.
    ProxyForbidden = "proxy-forbidden",
    /// The resource does not exist, cannot be watched, or may be served by an aggregated API.
    Uncacheable = "uncacheable",
    /// The store's feed is down.
    FeedDown = "feed-down",
    /// The version asked for is outside the store's history.
    History = "history",
    /// A namespace's labels, or the rules for derived ones, changed after the store's position.
    Relabelled = "relabelled",
    /// The store does not fit in `cache.maxMemory`.
    MaxMemory = "max-memory",
    /// There are `cache.maxStores` stores already.
    MaxStores = "max-stores",
    /// It asks for a subresource.
    Subresource = "subresource",
    /// Its path is not the plain spelling, or does not fit the resource's scope.
    Path = "path",
    /// It has a parameter, or a mix of them, that the cache leaves to the apiserver.
    Parameter = "parameter",
    /// Its selector is invalid, or names a field that the store lacks.
    Selector = "selector",
    /// It prefers a media type that no store holds.
    MediaType = "media-type",
    /// It asks for a WebSocket.
    Upgrade = "upgrade",
    /// The audit log's queue is full, or the apiserver would not name the caller.
    Audit = "audit",
    /// The proxy refused it.
    Refused = "refused",
}

/// One condition of a hit.
pub fn require(holds: bool, otherwise: Bypass) -> Result<(), Bypass> {
    holds.then_some(()).ok_or(otherwise)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Hit,
    /// A hit with a proof from before the read, by `cache.maxStaleness`.
    Bounded,
    /// A hit during an outage, by `cache.staleIfError`.
    Stale,
    Forwarded(Bypass),
    /// One of the proxy's own limits refused it with 429.
    Throttled,
}

impl Source {
    pub fn is_hit(self) -> bool {
        matches!(self, Self::Hit | Self::Bounded | Self::Stale)
    }

    pub fn header(self) -> HeaderValue {
        HeaderValue::from_static(match self {
            Self::Hit => "kubeveil; hit",
            Self::Bounded => "kubeveil; hit; detail=bounded",
            Self::Stale => "kubeveil; hit; detail=stale",
            Self::Forwarded(reason) => reason.header(),
            Self::Throttled => "kubeveil; fwd=bypass; detail=throttled",
        })
    }
}
