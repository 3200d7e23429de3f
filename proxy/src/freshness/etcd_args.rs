//! The flags for etcd, which every build accepts so that it can say what it lacks.

use std::path::PathBuf;

#[derive(Clone, Debug, clap::Args)]
pub struct EtcdArgs {
    /// Prove freshness from these etcd members, read-only (cargo feature `etcd`)
    #[arg(long, value_name = "URL,...", value_delimiter = ',')]
    pub etcd_servers: Vec<String>,
    /// The CA of etcd's serving certificates
    #[arg(long, value_name = "FILE", requires = "etcd_servers")]
    pub etcd_cafile: Option<PathBuf>,
    /// The client certificate for etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd_servers", "etcd_keyfile"])]
    pub etcd_certfile: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "etcd_certfile")]
    pub etcd_keyfile: Option<PathBuf>,
    /// The apiserver's own --etcd-prefix
    #[arg(long, value_name = "PATH", default_value = "/registry")]
    pub etcd_prefix: String,
}
