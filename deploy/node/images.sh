# shellcheck shell=bash
# The node's images. No registry can be reached, so they are made from this machine's programs.

export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=overlay

import_image() {
  buildah push --quiet "$1" "docker-archive:/var/lib/containers/image.tar:$1"
  ctr --namespace k8s.io images import /var/lib/containers/image.tar >/dev/null
  rm /var/lib/containers/image.tar
}

# From NAME BASE FOLDER [FLAG]..., an image with the files of FOLDER, configured by `buildah config`.
assemble() {
  local container
  container=$(buildah from --pull-never "$2")
  buildah copy --quiet "$container" "$3" /
  buildah config "${@:4}" "$container"
  buildah commit --quiet --rm "$container" "localhost/$1" >/dev/null
  rm -r "$3"
}

# A new folder with these programs in /usr/local/bin, and the libraries that they load.
folder_with() {
  local folder program library
  folder=$(mktemp -d -p /var/lib/containers)
  mkdir -p "$folder"/{usr/local/bin,tmp}
  chmod 755 "$folder"
  chmod 1777 "$folder/tmp"
  for program; do
    cp -L "$(command -v "$program")" "$folder/usr/local/bin"
    for library in $(ldd "$(command -v "$program")" 2>/dev/null | grep -o ' /lib[^ ]*\|^\s/lib[^ ]*'); do
      cp -L --parents "$library" "$folder"
    done
  done
  echo "$folder"
}

# From TAG SOURCE, the image of deploy/Containerfile. The builder borrows this machine's toolchain.
build_kubeveil() {
  local mounts=() folder
  mkdir -p "$CACHE/target-$1"
  for folder in /usr /etc/alternatives "$CARGO_HOME" "$RUSTUP_HOME"; do mounts+=(--volume "$folder:$folder:ro"); done
  buildah build --pull-never --file "$CHECKOUT/deploy/Containerfile" --tag "localhost/kubeveil:$1" \
    --build-arg BUILD_IMAGE=localhost/builder --build-arg BASE_IMAGE=localhost/base \
    "${mounts[@]}" --volume "$CACHE/target-$1:/target" "$2" &>/var/log/node/build.log ||
    { tail -n 40 /var/log/node/build.log; return 1; }
  import_image "localhost/kubeveil:$1"
}

build_images() {
  local folder program settings=() setting version
  version=$(sed -n 's/^appVersion: //p' deploy/chart/Chart.yaml)
  # Like a distroless image, it has the C library and no shell.
  folder=$(folder_with "$CARGO_HOME/bin/cargo")
  rm "$folder/usr/local/bin/cargo"
  assemble base scratch "$folder" --env PATH=/usr/local/bin

  folder=$(mktemp -d -p /var/lib/containers)
  mkdir -p "$folder"/{usr,tmp}
  for program in bin lib lib64 sbin; do ln -s "usr/$program" "$folder/$program"; done
  for setting in "PATH=$CARGO_HOME/bin:/usr/bin" "CARGO_HOME=$CARGO_HOME" "RUSTUP_HOME=$RUSTUP_HOME" \
    CARGO_TARGET_DIR=/target CARGO_NET_OFFLINE=true $PROFILE; do
    settings+=(--env "$setting")
  done
  assemble builder scratch "$folder" "${settings[@]}"
  build_kubeveil "$version" "$CHECKOUT"
  build_kubeveil "$EARLIER_RELEASE" "$CACHE/$EARLIER_RELEASE"

  for program in kube-{apiserver,controller-manager,scheduler}:"v$KUBERNETES_VERSION" etcd:3.4.16 coredns:local; do
    assemble "$program" localhost/base "$(folder_with "${program%:*}")" --entrypoint "[\"${program%:*}\"]"
    import_image "localhost/$program"
  done
  for program in pause:local "tools:local kubectl"; do
    read -r program setting <<<"$program"
    folder=$(folder_with busybox ${setting:+"$setting"})
    for setting in $(busybox --list); do ln -s busybox "$folder/usr/local/bin/$setting" 2>/dev/null || true; done
    assemble "$program" localhost/base "$folder" --cmd '["sh", "-c", "trap exit TERM; sleep 999999 & wait"]'
    import_image "localhost/$program"
  done
  ctr --namespace k8s.io images tag localhost/tools:local "registry.k8s.io/kubectl:v$KUBERNETES_VERSION" >/dev/null
  # The manual's commands also run it outside a pod.
  cp "$(buildah mount "$(buildah from "localhost/kubeveil:$version")")/usr/local/bin/kubeveil" /usr/local/bin
}
