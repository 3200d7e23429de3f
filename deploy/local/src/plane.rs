//! etcd and kube-apiserver, and the controller manager and scheduler on request.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use aws_lc_rs::hmac;
use aws_lc_rs::rand::SystemRandom;
use rcgen::{KeyPair, PKCS_RSA_SHA256};

use crate::process::path_flag;
use crate::{
    Authority, Binaries, Certificate, Client, Credential, Endpoint, Etcd, Process, Scratch,
};

const ADMIN: &str = "admin";

/// A user with a static token, and no rights until RBAC grants some.
#[derive(Clone, Debug)]
pub struct User {
    /// The user name.
    pub(crate) name: String,
    /// Groups besides `system:authenticated`.
    pub(crate) groups: Vec<String>,
}

impl User {
    /// A user in `groups`.
    pub fn new(name: impl Into<String>, groups: &[&str]) -> Self {
        Self {
            name: name.into(),
            groups: groups.iter().map(|group| group.to_string()).collect(),
        }
    }
}

/// How to start a control plane.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The programs to run. By default, those that the environment names.
    pub binaries: Binaries,
    /// Users besides `admin`.
    pub users: Vec<User>,
    /// More flags for kube-apiserver. They come last, so a flag that takes one value overrides ours.
    pub apiserver_flags: Vec<String>,
    /// Whether etcd serves TLS and demands client certificates.
    pub etcd_tls: bool,
}

/// A running kube-apiserver. It dereferences to its process.
pub struct ApiServer {
    process: Process,
    endpoint: Endpoint,
}

impl ApiServer {
    async fn start(launch: &Launch, etcd: &Etcd, flags: &[String]) -> Result<Self> {
        let endpoint = Endpoint::on_free_port(Some(launch.authority.pem()))?;
        let mut command = Command::new(launch.options.binaries.path("kube-apiserver")?);
        // A second `--etcd-servers` would add to the first.
        let names_etcd = flags.iter().any(|it| it.starts_with("--etcd-servers="));
        command
            .arg(format!("--secure-port={}", endpoint.address.port()))
            .args(if names_etcd { Vec::new() } else { etcd.flags() })
            .args(launch.apiserver_flags())
            .args(&launch.options.apiserver_flags)
            .args(flags);
        let probe = endpoint.client(&Credential::Token(launch.token(ADMIN)));
        let process = Process::spawn(&command, &launch.scratch)?.probed_at(probe, "/readyz");
        process.ready().await?;
        Ok(Self { process, endpoint })
    }

    /// Where clients reach it.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Deref for ApiServer {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

/// A running etcd and kube-apiserver, with the Node and RBAC authorizers and API aggregation.
///
/// ServiceAccount admission is off, so that pods can be created without a controller manager.
pub struct ControlPlane {
    apiserver: ApiServer,
    etcd: Etcd,
    other_members: Vec<Etcd>,
    launch: Launch,
}

impl ControlPlane {
    /// Installs what is missing, starts both servers, and waits until they are ready.
    pub async fn start(options: Options) -> Result<Self> {
        Self::start_with_members(options, 1).await
    }

    /// The same with so many members of etcd. Apiservers use the first.
    pub async fn start_with_members(options: Options, members: usize) -> Result<Self> {
        let launch = Launch::prepare(options)?;
        let mut other_members = launch.start_etcd(members.max(1)).await?;
        let etcd = other_members.remove(0);
        let apiserver = ApiServer::start(&launch, &etcd, &[]).await?;
        Ok(Self {
            apiserver,
            etcd,
            other_members,
            launch,
        })
    }

    /// The first apiserver.
    pub fn apiserver(&self) -> &ApiServer {
        &self.apiserver
    }

    /// Its etcd.
    pub fn etcd(&self) -> &Etcd {
        &self.etcd
    }

    /// The programs it runs, and the kubectl that goes with them.
    pub fn binaries(&self) -> &Binaries {
        &self.launch.options.binaries
    }

    /// The authority behind serving certificates, and the client certificates that are accepted.
    pub fn authority(&self) -> &Authority {
        &self.launch.authority
    }

    /// The certificate whose `X-Remote-*` headers the apiserver believes.
    pub fn front_proxy(&self) -> &Certificate {
        &self.launch.front_proxy
    }

    /// The file of the key that signs ServiceAccount tokens.
    pub fn service_account_key(&self) -> &Path {
        &self.launch.signing_key
    }

    /// A folder for files that go when the control plane does.
    pub fn scratch(&self) -> &Arc<Scratch> {
        &self.launch.scratch
    }

    /// The static token of `admin` or of a user in the options. Any other name gets an invalid one.
    pub fn token(&self, user: &str) -> String {
        self.launch.token(user)
    }

    /// That token as a credential.
    pub fn user(&self, name: &str) -> Credential {
        Credential::Token(self.token(name))
    }

    /// The user `admin`, of `system:masters`.
    pub fn admin(&self) -> Credential {
        self.user(ADMIN)
    }

    /// A client certificate for any user and groups.
    pub fn certificate(&self, user: &str, groups: &[&str]) -> Result<Credential> {
        self.authority()
            .client(user, groups)
            .map(Credential::Certificate)
    }

    /// A new client that calls the first apiserver as `admin`.
    pub fn client(&self) -> Client {
        self.apiserver.endpoint.client(&self.admin())
    }

    /// Writes a kubeconfig that points at `endpoint`.
    pub fn write_kubeconfig(
        &self,
        endpoint: &Endpoint,
        credential: &Credential,
    ) -> Result<PathBuf> {
        self.scratch().write(
            "kubeconfig",
            serde_saphyr::to_string(&endpoint.kubeconfig(credential))?,
        )
    }

    /// Starts another apiserver on the same etcd, with the same keys, users and flags, plus `flags`.
    pub async fn start_apiserver(&self, flags: &[String]) -> Result<ApiServer> {
        ApiServer::start(&self.launch, &self.etcd, flags).await
    }

    /// Every member of etcd.
    pub fn etcd_members(&self) -> impl Iterator<Item = &Etcd> {
        std::iter::once(&self.etcd).chain(&self.other_members)
    }

    /// Starts another, empty etcd that takes the same credentials as the first.
    pub async fn start_etcd(&self) -> Result<Etcd> {
        Ok(self.launch.start_etcd(1).await?.remove(0))
    }

    /// Starts kube-controller-manager without leader election, and does not wait for its controllers.
    ///
    /// As `system:kube-controller-manager` it needs `--use-service-account-credentials`, or the
    /// group `system:masters`.
    pub fn start_controller_manager(&self, kubeconfig: &Path, flags: &[&str]) -> Result<Process> {
        let mut command = self.component("kube-controller-manager", kubeconfig)?;
        command.args([
            path_flag("service-account-private-key-file", &self.launch.signing_key),
            path_flag("root-ca-file", self.authority().file()),
            // It would otherwise create this folder under /usr.
            path_flag(
                "flex-volume-plugin-dir",
                self.scratch().unique("volume-plugins"),
            ),
        ]);
        Process::spawn(command.args(flags), self.scratch())
    }

    /// Starts kube-scheduler without leader election, and does not wait for it.
    pub fn start_scheduler(&self, kubeconfig: &Path, flags: &[&str]) -> Result<Process> {
        Process::spawn(
            self.component("kube-scheduler", kubeconfig)?.args(flags),
            self.scratch(),
        )
    }

    fn component(&self, program: &str, kubeconfig: &Path) -> Result<Command> {
        let mut command = Command::new(self.binaries().path(program)?);
        command
            .args(["--leader-elect=false", "--secure-port=0"])
            .arg(path_flag("kubeconfig", kubeconfig));
        Ok(command)
    }
}

/// The keys and files that every apiserver of one control plane shares.
struct Launch {
    options: Options,
    scratch: Arc<Scratch>,
    authority: Authority,
    serving: Certificate,
    front_proxy_authority: Authority,
    front_proxy: Certificate,
    signing_key: PathBuf,
    verifying_key: PathBuf,
    token_secret: hmac::Key,
    token_file: PathBuf,
}

impl Launch {
    fn prepare(options: Options) -> Result<Self> {
        let scratch = Arc::new(Scratch::new()?);
        let authority = Authority::new("kubeveil-local", &scratch)?;
        let front_proxy_authority = Authority::new("kubeveil-local-front-proxy", &scratch)?;
        // As kubeadm and the managed clusters have. A token of another kind costs more to verify.
        let service_accounts = KeyPair::generate_for(&PKCS_RSA_SHA256)?;
        let token_secret = hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new())
            .map_err(|_| anyhow!("the system gave no random bytes"))?;
        let admin = User::new(ADMIN, &["system:masters"]);
        let tokens = options
            .users
            .iter()
            .chain([&admin])
            .map(|User { name, groups }| {
                let groups = match groups.join(",") {
                    none if none.is_empty() => none,
                    some => format!(",\"{some}\""),
                };
                format!(
                    "{},\"{name}\",\"{name}\"{groups}\n",
                    token(&token_secret, name)
                )
            });
        Ok(Self {
            serving: authority.serving(&[])?,
            front_proxy: front_proxy_authority.client("front-proxy-client", &[])?,
            signing_key: scratch.write("service-accounts.key", service_accounts.serialize_pem())?,
            verifying_key: scratch
                .write("service-accounts.pub", service_accounts.public_key_pem())?,
            token_file: scratch.write("tokens.csv", tokens.collect::<String>())?,
            options,
            scratch,
            authority,
            front_proxy_authority,
            token_secret,
        })
    }

    async fn start_etcd(&self, members: usize) -> Result<Vec<Etcd>> {
        let tls = self.options.etcd_tls.then_some(&self.authority);
        Etcd::start_members(
            members,
            &self.options.binaries.path("etcd")?,
            tls,
            &self.scratch,
        )
        .await
    }

    fn token(&self, user: &str) -> String {
        token(&self.token_secret, user)
    }

    fn apiserver_flags(&self) -> impl Iterator<Item = String> {
        let fixed = [
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            // The `kubernetes` Service may not have a loopback endpoint.
            "--endpoint-reconciler-type=none",
            // A webhook's Service is called at its cluster IP, which must not lead off this machine.
            "--service-cluster-ip-range=127.96.0.0/16",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--disable-admission-plugins=ServiceAccount",
            "--allow-privileged=true",
            "--requestheader-allowed-names=front-proxy-client",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
        ];
        // The apiserver refuses to be told its authorizers in both ways.
        let mut flags = self.options.apiserver_flags.iter();
        let has_file = flags.any(|it| it.starts_with("--authorization-config="));
        let mode = (!has_file).then_some("--authorization-mode=Node,RBAC");
        fixed.into_iter().chain(mode).map(String::from).chain([
            path_flag("cert-dir", self.scratch.path()),
            path_flag("tls-cert-file", &self.serving.cert_file),
            path_flag("tls-private-key-file", &self.serving.key_file),
            path_flag("client-ca-file", self.authority.file()),
            path_flag("token-auth-file", &self.token_file),
            path_flag("service-account-key-file", &self.verifying_key),
            path_flag("service-account-signing-key-file", &self.signing_key),
            path_flag(
                "requestheader-client-ca-file",
                self.front_proxy_authority.file(),
            ),
            path_flag("proxy-client-cert-file", &self.front_proxy.cert_file),
            path_flag("proxy-client-key-file", &self.front_proxy.key_file),
        ])
    }
}

/// Keyed by a secret, so that one user's token tells nothing of another's.
fn token(secret: &hmac::Key, user: &str) -> String {
    hex::encode(hmac::sign(secret, user.as_bytes()))
}
