//! Keeping the proxy's own credentials current: from rotated files, a plugin, or an OIDC issuer.
//!
//! One renewal runs at a time and serves all requests. It ends in a new transport, so that a new
//! certificate is also presented on new connections.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use arc_swap::ArcSwap;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::sync::{Mutex, Notify};

use super::kubeconfig::{KubeconfigArgs, Loaded};
use super::transport::Transport;
use super::{exec, oidc};
use crate::config::files::FileWatch;

/// The least time between two renewals that did not help.
const PAUSE: Duration = Duration::from_secs(5);
/// A credential is renewed when a quarter of its life is left, and no sooner than this.
const MAX_LEAD: SignedDuration = SignedDuration::from_secs(60);
/// Expiry is by the wall clock, which jumps when a laptop wakes.
const CLOCK_CHECK: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    FilesChanged,
    Expiry,
    /// The apiserver answered 401.
    Refusal,
}

#[derive(Default)]
struct Credential {
    /// For a renewal after the kubeconfig has gone, as a temporary one does.
    last_read: Option<Loaded>,
    /// What a plugin issued, and the settings that it ran with.
    issued: Option<(Value, exec::Issued)>,
    /// Renewed OIDC settings that could not be stored, and the stored ones that they replace.
    unstored: Option<(oidc::Settings, oidc::Settings)>,
    /// When to renew ahead of expiry. That is tried once.
    renew_at: Option<Timestamp>,
    paused_until: Option<Instant>,
}

pub struct Renewal {
    pub transport: ArcSwap<Transport>,
    /// The files as they were when `transport` was made from them.
    pub files: ArcSwap<FileWatch>,
    source: KubeconfigArgs,
    state: Mutex<Credential>,
    renewed: Notify,
}

impl Credential {
    /// Puts what a plugin or an issuer gives into `loaded`, and returns when that expires.
    async fn obtain(
        &mut self,
        loaded: &mut Loaded,
        cause: Cause,
    ) -> anyhow::Result<Option<Timestamp>> {
        let user = &mut loaded.user;
        if let Some(provider) = user.auth_provider.take_if(|it| it.name == "oidc") {
            let settings = self.oidc(loaded, provider.config, cause).await;
            let settings = settings.context("the auth-provider oidc cannot renew its id-token")?;
            loaded.user.token = settings.get(oidc::ID_TOKEN).map(|it| it.as_str().into());
            return Ok(oidc::expiry(&settings));
        }
        if let Some(provider) = &user.auth_provider {
            bail!(
                "kubectl no longer has the auth-provider {}; use an exec plugin, such as \
                 gke-gcloud-auth-plugin or kubelogin",
                provider.name
            );
        }
        // As in kubectl, any other credential comes first.
        let has_other =
            user.token.is_some() || user.username.is_some() || loaded.certificate.is_some();
        let Some(plugin) = loaded.user.exec.as_ref().filter(|_| !has_other) else {
            return Ok(None);
        };
        let settings = json!([plugin, loaded.cluster_info()]);
        let issued = match &self.issued {
            Some((old, issued)) if *old == settings && cause == Cause::FilesChanged => {
                issued.clone()
            }
            _ => exec::run(plugin, loaded.cluster_info()).await?,
        };
        loaded.user.token = issued.token.as_deref().map(Into::into);
        if let Some(chain) = &issued.client_certificate_data {
            let key = issued
                .client_key_data
                .clone()
                .context("the exec plugin gave no clientKeyData")?;
            loaded.certificate = Some((chain.clone().into(), key.into()));
        }
        Ok(self
            .issued
            .insert((settings, issued))
            .1
            .expiration_timestamp)
    }

    async fn oidc(
        &mut self,
        loaded: &Loaded,
        stored: oidc::Settings,
        cause: Cause,
    ) -> anyhow::Result<oidc::Settings> {
        let mut settings = match &self.unstored {
            Some((renewed, replaced)) if *replaced == stored => renewed.clone(),
            _ => stored.clone(),
        };
        // kubectl may have renewed it meanwhile. A token that names no expiry is used as it is.
        let lead = if cause == Cause::Expiry {
            MAX_LEAD
        } else {
            SignedDuration::ZERO
        };
        let is_due = match oidc::expiry(&settings) {
            Some(expiry) => expiry.duration_since(Timestamp::now()) <= lead,
            None => settings.get(oidc::ID_TOKEN).is_none_or(String::is_empty),
        };
        if is_due {
            oidc::renew(&mut settings).await?;
            self.unstored = None;
            if let Err(error) = oidc::store(&loaded.kubeconfigs, &loaded.user_name, &settings) {
                tracing::warn!(
                    "cannot store the renewed OIDC tokens in {}: {error}",
                    loaded.origin
                );
                self.unstored = Some((settings.clone(), stored));
            }
        }
        Ok(settings)
    }

    async fn connect(
        &mut self,
        source: &KubeconfigArgs,
        cause: Cause,
    ) -> anyhow::Result<(Transport, Loaded)> {
        let source = source.clone();
        let mut loaded = match tokio::task::spawn_blocking(move || source.load()).await? {
            Ok(loaded) => self.last_read.insert(loaded).clone(),
            Err(error) => (self
                .last_read
                .clone()
                .filter(|_| cause != Cause::FilesChanged))
            .ok_or(error)?,
        };
        let expires = self
            .obtain(&mut loaded, cause)
            .await
            .with_context(|| loaded.origin.clone())?;
        let build = move || {
            let transport = Transport::new(&loaded, expires);
            Ok((transport.context(loaded.origin.clone())?, loaded))
        };
        tokio::task::spawn_blocking(build).await?
    }

    fn plan_renewal(&mut self, before: Option<Timestamp>, expires: Option<Timestamp>) {
        // A plugin that keeps giving one credential is not asked again until that has expired.
        if expires != before {
            let lead = |it: Timestamp| (it.duration_since(Timestamp::now()) / 4).min(MAX_LEAD);
            self.renew_at = expires.and_then(|it| it.checked_sub(lead(it)).ok());
        }
    }
}

fn has_expired(transport: &Transport) -> bool {
    transport.expires.is_some_and(|it| it <= Timestamp::now())
}

impl Renewal {
    /// Also returns the namespace of the kubeconfig's context.
    pub async fn new(args: &KubeconfigArgs) -> anyhow::Result<(Arc<Self>, String)> {
        let mut state = Credential::default();
        let (transport, loaded) = state.connect(args, Cause::FilesChanged).await?;
        state.plan_renewal(None, transport.expires);
        let renewal = Self {
            transport: ArcSwap::from_pointee(transport),
            files: ArcSwap::from_pointee(loaded.watch),
            source: loaded.source,
            state: state.into(),
            renewed: Notify::new(),
        };
        Ok((renewal.into(), loaded.namespace))
    }

    /// The transport for a request, which waits for a renewal only if it needs an expired credential.
    pub async fn transport_for(self: &Arc<Self>, is_own: bool) -> Arc<Transport> {
        let transport = self.transport.load_full();
        if !is_own || !has_expired(&transport) {
            return transport;
        }
        // A plugin's word on expiry may be wrong, so what it gave last is still tried.
        Box::pin(self.renew(&transport, Cause::Expiry))
            .await
            .unwrap_or(transport)
    }

    /// The transport that replaces `old`, if there is one to be had.
    pub async fn renew(
        self: &Arc<Self>,
        old: &Arc<Transport>,
        cause: Cause,
    ) -> Option<Arc<Transport>> {
        let (this, seen) = (self.clone(), old.clone());
        // In a task of its own, so that a client who leaves cuts no login short.
        tokio::spawn(async move { this.renew_once(&seen, cause).await })
            .await
            .ok()?;
        Some(self.transport.load_full()).filter(|now| !Arc::ptr_eq(now, old))
    }

    async fn renew_once(&self, seen: &Arc<Transport>, cause: Cause) {
        let (mut state, old) = (self.state.lock().await, self.transport.load_full());
        let is_paused = state.paused_until.is_some_and(|it| it > Instant::now());
        if cause != Cause::FilesChanged && (is_paused || !Arc::ptr_eq(&old, seen)) {
            return;
        }
        let renewed = state
            .connect(&self.source, cause)
            .await
            .and_then(|renewed| {
                // The stores hold one cluster's objects.
                ensure!(renewed.0.bases == old.bases, "a new server needs a restart");
                Ok(renewed)
            });
        let may_not_help = cause == Cause::Refusal
            || renewed
                .as_ref()
                .map_or(has_expired(&old), |it| has_expired(&it.0));
        state.paused_until = may_not_help.then(|| Instant::now() + PAUSE);
        match renewed {
            Ok((transport, loaded)) => {
                state.plan_renewal(old.expires, transport.expires);
                self.transport.store(Arc::new(transport));
                self.files.store(Arc::new(loaded.watch));
                self.renewed.notify_one();
                tracing::info!("read the upstream credentials again");
            }
            Err(error) => tracing::warn!("keeping the old upstream credentials: {error:#}"),
        }
    }

    /// Takes up rotated certificates, CAs and tokens, and renews ahead of expiry. Runs for ever.
    pub async fn run(self: Arc<Self>) {
        let follow_files = async {
            let mut watch = FileWatch::clone(&self.files.load());
            loop {
                watch.changed().await;
                let old = self.transport.load_full();
                if self.renew(&old, Cause::FilesChanged).await.is_some() {
                    watch = FileWatch::clone(&self.files.load());
                }
            }
        };
        let follow_clock = async {
            loop {
                let (mut state, now) = (self.state.lock().await, Timestamp::now());
                let is_due = state.renew_at.take_if(|it| *it <= now).is_some();
                let left = state
                    .renew_at
                    .and_then(|it| it.duration_since(now).try_into().ok());
                drop(state);
                if is_due {
                    self.renew(&self.transport.load_full(), Cause::Expiry).await;
                }
                let wait = CLOCK_CHECK.min(left.unwrap_or(CLOCK_CHECK));
                let _ = tokio::time::timeout(wait, self.renewed.notified()).await;
            }
        };
        tokio::join!(follow_files, follow_clock);
    }
}
