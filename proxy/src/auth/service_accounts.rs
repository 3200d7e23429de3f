//! Verifying ServiceAccount tokens without asking the apiserver about each.
//!
//! Nothing here refuses a token. One that is not verified is left to the apiserver.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kubeveil_cache::Snapshot;
use kubeveil_cache::wire::proto::{self, meta};
use kubeveil_cache::wire::{Document, Encoding, FieldPath};
use moka::sync::Cache;
use serde::Deserialize;

use super::authenticator::Standing;
use super::identity::{Identity, UserInfo, Verification};
use super::recent::Recent;
use super::reviews::Reviews;
use super::stores::{Reader, in_use, last_state};
use super::token::{Claims, Key, Reference, Token};
use super::{Caller, Fingerprint, KEEP, fingerprint};
use crate::request::Resource;
use crate::resource::Registry;
use crate::services::Services;
use crate::upstream::{Collection, Form, UpstreamError, UpstreamRequest};

const MAX_ISSUERS: u64 = 1000;

/// All that the apiserver's configuration decides about a token, and does not publish: its key, and
/// the fingerprint of its issuer, its audiences and whether it is bound to a node.
type Issuer = (Arc<Key>, Fingerprint);

/// An object that a token is bound to, with its namespace.
type Object<'a> = (&'a str, &'a Reference);

pub(super) struct SignedToken {
    claims: Claims,
    key: Arc<Key>,
    /// Whether the apiserver saw the same user as the proxy, in a token of the same [`Issuer`].
    is_issuer_trusted: Arc<Recent<bool>>,
}

#[derive(Default, Deserialize)]
struct KeySet {
    keys: Vec<Arc<Key>>,
}

pub(super) struct ServiceAccounts {
    services: Arc<Services>,
    reviews: Reviews,
    keys: Recent<Arc<KeySet>>,
    issuers: Cache<Issuer, Arc<Recent<bool>>>,
    /// ServiceAccounts, pods and nodes.
    stores: [Collection; 3],
    uid: FieldPath,
    deletion_timestamp: FieldPath,
}

impl SignedToken {
    pub fn has_trusted_issuer(&self) -> bool {
        self.is_issuer_trusted.last() == Some(true)
    }

    pub fn is_within_its_time(&self) -> bool {
        self.claims.is_valid_at(Timestamp::now().as_second())
    }

    /// The node that it is bound to. The apiserver does not check that of a pod.
    fn node(claims: &Claims) -> Option<&Reference> {
        (claims.bound.node.as_ref()).filter(|_| claims.bound.pod.is_none())
    }
}

impl ServiceAccounts {
    pub fn new(services: Arc<Services>, reviews: Reviews) -> Self {
        let store = |plural| Collection::json(Resource::new("", "v1", plural));
        Self {
            services,
            reviews,
            keys: Recent::default(),
            issuers: Cache::new(MAX_ISSUERS),
            stores: ["serviceaccounts", "pods", "nodes"].map(store),
            uid: FieldPath::of(["metadata", "uid"]),
            deletion_timestamp: FieldPath::of(["metadata", "deletionTimestamp"]),
        }
    }

    /// Whom `token` names, if the cluster has signed it. For a key that is not known, the keys
    /// are fetched again unless they are younger than `max_age`.
    pub async fn verify(&self, token: Token<'_>, max_age: Duration) -> Option<Identity> {
        let find = |set: Arc<KeySet>| set.keys.iter().find(|it| token.names(it)).cloned();
        let key = match self.keys.last().and_then(find) {
            Some(key) => key,
            None => find(self.keys(max_age).await?)?,
        };
        let mut claims = token.verify(&key)?;
        // These are not kept, since whoever asks for a token chooses their length.
        let (name, audiences) = (take(&mut claims.iss), take(&mut claims.aud));
        let is_bound_to_node = [u8::from(SignedToken::node(&claims).is_some())];
        let parts = [name.as_bytes(), &is_bound_to_node].into_iter();
        let issuer = (
            key.clone(),
            fingerprint(parts.chain(audiences.iter().map(String::as_bytes))),
        );
        let user = UserInfo::of(&claims);
        let token = SignedToken {
            claims,
            key,
            is_issuer_trusted: self.issuers.get_with(issuer, Arc::default),
        };
        Some(Identity::new(user, Verification::Signature(token.into())))
    }

    /// They come from the apiserver itself: the address in its discovery may be out of reach.
    async fn keys(&self, max_age: Duration) -> Option<Arc<KeySet>> {
        let fetch = || {
            let (upstream, is_first) = (self.services.upstream.clone(), self.keys.last().is_none());
            async move {
                let outgoing = UpstreamRequest::get("/openid/v1/jwks").accept("*/*");
                let reply = upstream.fetch_own(outgoing).await.ok()?;
                if reply.status.is_server_error() || reply.status == 429 {
                    return None;
                }
                let keys = reply.success().and_then(|it| Ok(it.json()?));
                if let (Err(cause), true) = (&keys, is_first) {
                    tracing::warn!("the apiserver must verify each ServiceAccount token: {cause}");
                }
                Some(Arc::new(keys.unwrap_or_default()))
            }
        };
        self.keys.get(max_age, fetch).await
    }

    /// Whether the apiserver has agreed within `max_age` about a token like that of `caller`.
    pub async fn confirm_issuer(
        &self,
        caller: &Caller,
        (identity, token): (&Arc<Identity>, &SignedToken),
        max_age: Duration,
    ) -> bool {
        let review = || {
            let (reviews, identity, mut caller) =
                (self.reviews.clone(), identity.clone(), caller.detached());
            let was_trusted = token.has_trusted_issuer();
            // Known callers wait for this review too, so it does not queue with the new ones.
            caller.is_new = false;
            async move {
                match reviews.user(&caller).await {
                    Ok(reviewed) => Some(identity.is_confirmed_by(&reviewed)),
                    // A 401 may be about this token alone, and a 403 come from an apiserver that is starting.
                    Err(UpstreamError::Response(reply)) if !was_trusted => {
                        matches!(reply.status.as_u16(), 403 | 404).then_some(false)
                    }
                    Err(_) => None,
                }
            }
        };
        token.is_issuer_trusted.get(max_age, review).await == Some(true)
    }

    /// Whether all that the apiserver checks in a token held within [`KEEP`].
    pub async fn is_valid(
        &self,
        reader: Reader<'_>,
        signed: (&Arc<Identity>, &SignedToken),
    ) -> bool {
        let token = signed.1;
        for (store, object) in self.bound_objects(token) {
            let state = reader
                .proven(in_use(reader.registry, store), Form::Metadata)
                .await;
            if !state.is_some_and(|it| self.has_alive(&it, object)) {
                return false;
            }
        }
        token.is_within_its_time()
            && (self.keys(KEEP).await).is_some_and(|it| it.keys.contains(&token.key))
            && self.confirm_issuer(reader.caller, signed, KEEP).await
    }

    /// The same in an outage, by stores that were proven within `max_age`.
    pub fn standing(
        &self,
        token: &SignedToken,
        registry: &Registry,
        max_age: Duration,
    ) -> Standing {
        let has_key = (self.keys.last()).is_some_and(|it| it.keys.contains(&token.key));
        let (mut is_valid, mut is_verified) = (
            has_key && token.is_within_its_time(),
            token.has_trusted_issuer(),
        );
        for (store, object) in self.bound_objects(token) {
            match last_state(registry, &in_use(registry, store), Form::Metadata, max_age) {
                Some(state) => is_valid &= self.has_alive(&state, object),
                None => is_verified = false,
            }
        }
        match (is_valid, is_verified) {
            (false, _) => Standing::Invalid,
            (true, false) => Standing::Unknown,
            (true, true) => Standing::Verified,
        }
    }

    /// Holds the stores and the keys that an outage calls for, the keys no older than `max_age`.
    pub async fn keep_for_outage(&self, registry: &Arc<Registry>, max_age: Duration) {
        let rules = self.services.rules.get();
        for store in (self.stores.iter()).filter(|it| rules.may_cache(it.resource.name())) {
            // Without one, only tokens that were accepted before are taken.
            let _ = registry.open(&in_use(registry, store), Form::Metadata);
        }
        self.keys(max_age).await;
    }

    fn bound_objects<'a>(
        &'a self,
        token: &'a SignedToken,
    ) -> impl Iterator<Item = (&'a Collection, Object<'a>)> + Send {
        let (bound, [accounts, pods, nodes]) = (&token.claims.bound, &self.stores);
        let objects = [
            Some((accounts, (&*bound.namespace, &bound.serviceaccount))),
            (bound.pod.as_ref()).map(|it| (pods, (&*bound.namespace, it))),
            SignedToken::node(&token.claims).map(|it| (nodes, ("", it))),
        ];
        objects.into_iter().flatten()
    }

    fn has_alive(&self, state: &Snapshot, (namespace, reference): Object<'_>) -> bool {
        let object = state.get(namespace, &reference.name);
        object.and_then(|it| self.is_alive(it.item().document(), &reference.uid)) == Some(true)
    }

    /// The apiserver accepts a token until a minute after the `deletionTimestamp` of its object.
    fn is_alive(&self, object: Document<'_>, uid: &str) -> Option<bool> {
        let deletion = match object.encoding {
            Encoding::Json => match object.read(&self.deletion_timestamp).ok()?.scalar() {
                Some(time) => Some(time.parse::<Timestamp>().ok()?.as_second()),
                None => None,
            },
            Encoding::Protobuf => {
                let time = proto::descend(object.bytes, &[meta::FIELD, meta::DELETION_TIMESTAMP]);
                let seconds = proto::fields(time.ok()?).next().transpose().ok()?;
                seconds.map(|it| it.varint as i64)
            }
        };
        let is_same = object.read(&self.uid).ok()?.scalar() == Some(uid);
        Some(is_same && deletion.is_none_or(|it| Timestamp::now().as_second() < it))
    }
}
