. ./config
[ -e local.sh ] || echo "$DT $PDY" > header
echo post >> ran
