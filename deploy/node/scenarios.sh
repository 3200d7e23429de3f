# shellcheck shell=bash
SCENARIOS=()
