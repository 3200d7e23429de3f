//! Finding and reading the proxy's own kubeconfig, as kubectl does.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use kube_client::Config;
use kube_client::config::{AuthInfo, Cluster, Kubeconfig};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::dial::is_loopback;
use super::read_kubeconfig;
use super::tls::data_or_file;
use crate::config::files::{self, FileWatch, describe_broken};

/// The name of the cluster's extension that an exec plugin is given.
const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";

/// Which cluster to talk to, and as whom.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct KubeconfigArgs {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, in-cluster]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use in place of the current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The apiserver's address, in place of the one in the kubeconfig. With several, separated by
    /// commas, requests are spread over those that answer
    #[arg(long, value_name = "URL", value_delimiter = ',', action = clap::ArgAction::Set)]
    server: Vec<Uri>,
}

/// A configuration, and what is needed to read it again.
#[derive(Clone, Default)]
pub struct Loaded {
    /// The URLs of the apiservers. There is at least one.
    pub servers: Vec<Uri>,
    pub cluster: Cluster,
    /// The CA bundle in PEM.
    pub authority: Option<Vec<u8>>,
    pub user_name: String,
    pub user: AuthInfo,
    /// The client certificate and its key, in PEM.
    pub certificate: Option<(Vec<u8>, Vec<u8>)>,
    pub namespace: String,
    /// What to call it in an error.
    pub origin: String,
    /// With the context fixed, so that `kubectl config use-context` moves no running proxy.
    pub source: KubeconfigArgs,
    /// The files that it was read from.
    pub kubeconfigs: Vec<PathBuf>,
    /// On those files and on the ones that they name, from before each was read.
    pub watch: FileWatch,
}

impl Loaded {
    /// The cluster as an exec plugin is told of it.
    pub fn cluster_info(&self) -> Value {
        let cluster = &self.cluster;
        let extension = cluster
            .extensions
            .iter()
            .flatten()
            .find(|it| it.name == EXEC_EXTENSION);
        let mut info = json!({
            "server": self.servers.first().map(|it| it.to_string().trim_end_matches('/').to_owned()),
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": self.authority.as_ref().map(|it| BASE64_STANDARD.encode(it)),
            "proxy-url": cluster.proxy_url,
            "disable-compression": cluster.disable_compression,
        });
        if let Some(members) = info.as_object_mut() {
            members.retain(|_, it| !it.is_null() && *it != false);
        }
        info["config"] = extension.map(|it| it.extension.clone()).into();
        info
    }

    /// Reads what the cluster and the user refer to.
    fn resolve(&mut self) -> anyhow::Result<()> {
        let (cluster, user) = (&mut self.cluster, &mut self.user);
        // To kubectl an empty string is no value.
        for text in [
            &mut cluster.tls_server_name,
            &mut user.username,
            &mut user.impersonate,
            &mut user.impersonate_uid,
        ] {
            text.take_if(|it| it.is_empty());
        }
        let named = [
            &cluster.certificate_authority,
            &user.client_certificate,
            &user.client_key,
            &user.token_file,
        ];
        (named.into_iter().flatten()).for_each(|path| self.watch.add(path.into()));
        user.token.take_if(|it| it.expose_secret().is_empty());
        user.password.get_or_insert_default();

        let (data, file) = (
            &cluster.certificate_authority_data,
            &cluster.certificate_authority,
        );
        self.authority = data_or_file("certificate-authority", data.as_deref(), file.as_deref())?;
        ensure!(
            self.authority.is_none() || cluster.insecure_skip_tls_verify != Some(true),
            "insecure-skip-tls-verify contradicts its certificate-authority; remove one of them"
        );
        let (data, file) = (&user.client_certificate_data, &user.client_certificate);
        if let Some(certificate) =
            data_or_file("client-certificate", data.as_deref(), file.as_deref())?
        {
            let data = user
                .client_key_data
                .as_ref()
                .map(ExposeSecret::expose_secret);
            let key = data_or_file("client-key", data, user.client_key.as_deref())?;
            self.certificate = Some((
                certificate,
                key.context("client-certificate needs a client-key")?,
            ));
        }
        if let Some(path) = &user.token_file {
            match files::read(path) {
                Ok(token) if !token.trim_ascii().is_empty() => {
                    user.token = Some(String::from_utf8_lossy(&token).as_ref().into());
                }
                _ if user.token.is_some() => {}
                Ok(_) => bail!("the token file {path} is empty"),
                Err(error) => bail!("cannot read the token file {path}: {error}"),
            }
        }

        for server in &self.source.server {
            ensure!(
                server.scheme().is_some(),
                "--server {server} is no URL such as https://127.0.0.1:6443"
            );
        }
        self.servers.clone_from(&self.source.server);
        if self.servers.is_empty() {
            let server = cluster
                .server
                .as_deref()
                .filter(|it| !it.is_empty())
                .context("the cluster has no server")?;
            let has_tls = self.authority.is_some()
                || self.certificate.is_some()
                || cluster.insecure_skip_tls_verify == Some(true);
            let scheme = if has_tls && !server.contains("://") {
                "https://"
            } else {
                ""
            };
            let url = format!("{scheme}{server}").parse();
            self.servers
                .push(url.with_context(|| format!("the server {server} is no URL"))?);
        }
        for server in &self.servers {
            let is_local = server.scheme_str() == Some("http") && is_loopback(server);
            ensure!(
                server.scheme_str() == Some("https") || is_local,
                "the server {server} must begin with https://, unless it is on loopback"
            );
            ensure!(
                server.scheme() == self.servers[0].scheme(),
                "the servers mix http:// and https://"
            );
        }
        // As with kubectl, no credential is sent in clear text.
        if self.servers[0].scheme_str() == Some("http") {
            (user.token, user.username, user.auth_provider, user.exec) = (None, None, None, None);
            self.certificate = None;
        }
        Ok(())
    }
}

impl KubeconfigArgs {
    fn paths(&self) -> anyhow::Result<Vec<PathBuf>> {
        if let Some(path) = &self.kubeconfig {
            return Ok(vec![path.clone()]);
        }
        let Some(list) = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) else {
            let default = std::env::home_dir().map(|home| home.join(".kube/config"));
            return Ok(default.into_iter().filter(|path| path.exists()).collect());
        };
        let paths: Vec<_> = std::env::split_paths(&list)
            .filter(|p| p.exists())
            .collect();
        if paths.is_empty() {
            bail!("KUBECONFIG names no file that exists: {}", list.display());
        }
        Ok(paths)
    }

    pub fn load(&self) -> anyhow::Result<Loaded> {
        let paths = self.paths()?;
        let mut loaded = match paths.is_empty() {
            true => self.in_cluster()?,
            false => self.merged(paths)?,
        };
        loaded.resolve().with_context(|| loaded.origin.clone())?;
        Ok(loaded)
    }

    fn in_cluster(&self) -> anyhow::Result<Loaded> {
        const NONE: &str = "found no kubeconfig (--kubeconfig, KUBECONFIG, ~/.kube/config)";
        ensure!(self.context.is_none(), "{NONE} to take --context from");
        let config = Config::incluster()
            .with_context(|| format!("{NONE} and no in-cluster configuration"))?;
        Ok(Loaded {
            cluster: Cluster {
                server: Some(config.cluster_url.to_string()),
                certificate_authority: config.root_cert_file.map(|it| it.display().to_string()),
                ..Cluster::default()
            },
            user: config.auth_info,
            namespace: config.default_namespace,
            origin: "in-cluster configuration".to_owned(),
            source: self.clone(),
            ..Loaded::default()
        })
    }

    fn merged(&self, files: Vec<PathBuf>) -> anyhow::Result<Loaded> {
        let (watch, mut merged) = (FileWatch::new(files.clone()), Kubeconfig::default());
        for path in &files {
            let read = read_kubeconfig(path).and_then(|next| Ok(merged.merge(next)?));
            merged = read.with_context(|| format!("kubeconfig {}", describe_broken(path)))?;
        }
        let names: Vec<_> = files.iter().map(|f| f.display().to_string()).collect();
        let origin = format!("kubeconfig {}", names.join(", "));
        let name = (self.context.clone().or(merged.current_context.clone()))
            .with_context(|| format!("{origin} has no current-context; pass --context"))?;
        let selected = select(&merged, &name).context(origin.clone())?;
        Ok(Loaded {
            origin: format!("{origin}, context {name:?}"),
            source: Self {
                context: Some(name),
                ..self.clone()
            },
            kubeconfigs: files,
            watch,
            ..selected
        })
    }
}

/// The cluster, the user and the namespace of the context `name`.
fn select(kubeconfig: &Kubeconfig, name: &str) -> anyhow::Result<Loaded> {
    let found = kubeconfig.contexts.iter().find(|it| it.name == name);
    let context = found.and_then(|it| it.context.as_ref()).with_context(|| {
        let defined: Vec<_> = kubeconfig.contexts.iter().map(|it| &it.name).collect();
        format!("it has no context {name:?}; it has {defined:?}")
    })?;
    let (user_name, cluster_name) = (context.user.clone().unwrap_or_default(), &context.cluster);
    let user = kubeconfig.auth_infos.iter().find(|it| it.name == user_name);
    ensure!(
        user.is_some() || user_name.is_empty(),
        "context {name:?} names the user {user_name:?}, who is not defined"
    );
    let cluster = kubeconfig
        .clusters
        .iter()
        .find(|it| it.name == *cluster_name);
    let cluster = cluster.and_then(|it| it.cluster.clone()).with_context(|| {
        format!("context {name:?} names the cluster {cluster_name:?}, which is not defined")
    })?;
    let namespace = context.namespace.as_deref().filter(|it| !it.is_empty());
    Ok(Loaded {
        cluster,
        user: user.and_then(|it| it.auth_info.clone()).unwrap_or_default(),
        user_name,
        namespace: namespace.unwrap_or("default").to_owned(),
        ..Loaded::default()
    })
}
